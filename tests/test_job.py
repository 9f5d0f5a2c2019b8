import copy
import dataclasses
import json
import pickle

import pytest

from loadmaster import InputError, Job


def test_text_and_values_give_the_same_job():
    typed = Job(method="QLoRA", lr="2e-5", batch_size="8", lora_targets="q, v", delimiter="tab", eval_split="0.1")
    assert typed == Job(method="qlora", lr=2e-5, batch_size=8, lora_targets=["q", "v"], delimiter="\t", eval_split=0.1)
    assert Job(**json.loads(json.dumps(dataclasses.asdict(typed)))) == typed


def test_defaults_follow_the_method_and_leave_given_values():
    assert Job(method="full").with_defaults().lr < Job(method="lora").with_defaults().lr
    assert Job(max_grad_norm=0).with_defaults().max_grad_norm == 0


def test_a_job_knows_whether_its_method_was_stated():
    job = Job(max_length=512)
    copies = [
        job.with_defaults(),
        dataclasses.replace(job, seed=1),
        copy.deepcopy(job),
        pickle.loads(pickle.dumps(job)),
    ]
    assert not any(each.states_method for each in [job, Job(method=None), *copies])
    assert all(each.states_method for each in [Job(method="lora"), Job(lora_rank=8), Job(adapter="a")])
    assert dataclasses.replace(job, method="lora").states_method
    assert job.method == "lora" and {job} == {Job(method="lora", max_length=512)}
    assert type(dataclasses.asdict(job)["method"]) is str


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "--batch-size cannot be 0.\nfix: give a whole number from 1"),
        ({"batch_size": 2.5}, "--batch-size cannot be 2.5"),
        ({"epochs": 1e300}, "up to a million"),
        ({"lr": "nan"}, "--lr cannot be 'nan'"),
        ({"method": "dora"}, "one of full, lora, qlora"),
        ({"eval_split": "-1"}, "--eval-split cannot be '-1'"),
        ({"report_to": "mlflow"}, "one of tensorboard, wandb"),
        ({"encoding": "klingon"}, "an encoding such as"),
        ({"method": "full", "adapter": "a"}, "--method full trains none"),
        ({"eval_data": "a", "eval_split": 0.1}, "both say what to hold out"),
    ],
)
def test_refused(options, message):
    with pytest.raises(InputError, match=message):
        Job(**options)

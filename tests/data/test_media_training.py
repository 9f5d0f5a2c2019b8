"""Training on images and speech equals a stock loop, on one device and on two gloo ranks."""

import copy
import functools

import jiwer
import peft
import pytest
import torch
import transformers

import loadmaster
from loadmaster import Job
from loadmaster.config.plan import Overrides
from loadmaster.config.pretrained.tokenizer import read_tokenizer
from loadmaster.data.batching.feed import media_sample
from loadmaster.data.store import Examples
from loadmaster.hardware.host import cpu_workers
from loadmaster.kernels.registry import OPTIMIZATIONS, PACKING
from loadmaster.parallel.mesh import RankContext
from loadmaster.planner.defaults import default_plan
from loadmaster.planner.request import open_job
from loadmaster.tasks import prepare_data
from tests.support import command, media, plain, tiny, tuned
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.xdist_group("media")  # The ranks start once for the whole file.

# In steps of five: several images; one, so that a rank has none; none at all; and one example, so that a rank is idle.
ATTACHED = [1, 1, 0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1]
TRAINED = 7
JOB = {"method": "full", "batch_size": 5, "lr": 1e-3, "shuffle": False, "weight_decay": 0, "warmup": 0}


class Case:
    def __init__(self, name, folder, **job):
        self.folder, self.model = folder, media.save_model(name, folder / "model")
        self.data, self.rows = media.write_data(name, folder / "data" / "d.jsonl", ATTACHED)
        source, self.job = open_job(str(self.model), Job(**JOB | job))
        stored = prepare_data(str(self.data), self.job, source, read_tokenizer(source), folder, print)
        self.job, self.split = stored.job, stored.train

    def divided(self):
        """A file of the rows to train on, and one of the others."""
        parts = {"first.jsonl": self.rows[:TRAINED], "rest.jsonl": self.rows[TRAINED:]}
        return [tiny.write_jsonl(self.data.with_name(name), rows) for name, rows in parts.items()]

    def stock_examples(self, processor):
        return [media.stock_inputs(processor, row, self.data.parent) for row in self.rows]

    @functools.cached_property
    def reference(self):
        examples = self.stock_examples(transformers.AutoProcessor.from_pretrained(self.model))
        steps = [examples[start : start + 5] for start in range(0, len(examples), 5)]
        return plain.train(media.load(self.model), steps, 1e-3, loss_of=media.stock_loss)


class Rank(tuned.Rank):
    def __init__(self, case, rank=0, ranks=1, layout=None):
        overrides = Overrides(layout=layout, micro_batch_tokens=300, recompute=3 * (ranks - 1))
        plan = default_plan(case.job, cpu_workers(ranks, None), overrides, set(OPTIMIZATIONS) - {PACKING})
        context = RankContext(
            job=case.job, plan=plan, rank=rank, device=torch.device("cpu"), media=media_sample(case.split)
        )
        self.start(case.model, context, Examples(case.split))


def _train(probe, rank, ranks):
    worker = Rank(probe[0], rank, ranks, probe[1])
    return worker.train(), [[batch.media for batch in share.micro_batches] for share in worker.shares]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    tower = Case("llava", tmp_path_factory.mktemp("tower"), method="lora", lora_targets="linear_1")
    return {name: Case(name, tmp_path_factory.mktemp(name)) for name in media.MODELS} | {"tower": tower}


@pytest.fixture(scope="module")
def two_ranks(cases):
    trials = {(name, layout): (case, layout) for name, case in cases.items() for layout in ("ddp", "zero3")}
    adapted = copy.copy(cases["smolvlm"])
    adapted.job = open_job(str(adapted.model), Job(**JOB | {"method": "lora", "max_length": 2048}))[1]
    return on_ranks(2, _train, trials | {layout: (adapted, layout) for layout in ("ddp", "zero3")})


@pytest.mark.parametrize("name", media.MODELS)
def test_one_device_equals_a_stock_loop(name, cases):
    worker = Rank(cases[name])
    trace = worker.train()
    plain.assert_equal(trace, cases[name].reference)
    assert max(len(batch.inputs["labels"]) for batch in worker.shares[0].micro_batches if batch.media) > 1
    assert any(each.any() for key, each in trace.first_gradients.items() if "vision" in key or "conv1" in key)


@pytest.mark.parametrize("layout", ["ddp", "zero3"])
@pytest.mark.parametrize("name", media.MODELS)
def test_two_ranks_equal_a_stock_loop(name, layout, cases, two_ranks):
    for trace, _ in two_ranks[name, layout]:
        plain.assert_equal(trace, cases[name].reference)
    if name != "whisper":
        assert sorted(any(has_media[1]) for _, has_media in two_ranks[name, layout]) == [False, True]


def test_a_sharded_adapter_on_images_equals_a_replicated_one(two_ranks):
    plain.assert_equal(two_ranks["zero3"][0][0], two_ranks["ddp"][0][0])


@pytest.mark.parametrize("layout", ["ddp", "zero3"])
def test_a_rank_whose_pass_reaches_no_trained_weight_keeps_in_step(layout, cases, two_ranks):
    plain.assert_equal(two_ranks["tower", layout][1][0], Rank(cases["tower"]).train())


def test_a_run_on_images_is_predicted_and_opens_with_stock_code(cases, tmp_path):
    case, out = cases["smolvlm"], tmp_path / "out"
    data, held_out = case.divided()
    job = Job(**JOB | {"method": "lora", "eval_data": held_out})
    run = loadmaster.train(case.model, data, job, out=out, devices="cpu")
    examples = case.stock_examples(transformers.AutoProcessor.from_pretrained(out))[TRAINED:]
    model = peft.PeftModel.from_pretrained(media.load(case.model), out)
    assert run.evaluations[-1].loss == pytest.approx(media.stock_loss(model, examples).item(), rel=1e-4)
    assert run.evaluations[-1].loss < run.evaluations[0].loss
    assert run.plan.devices[0].peak_allocated_bytes == pytest.approx(run.devices[0].peak_bytes, rel=0.05)


def test_images_of_unlike_tiles_in_one_pass_are_planned(cases):
    case = cases["smolvlm"]
    plans = [
        loadmaster.plan(case.model, Job(**JOB), data=case.data, devices="A6000", micro_batch_tokens=tokens)
        for tokens in (100, 400)
    ]
    assert plans[0].devices[0].peak_allocated_bytes < plans[1].devices[0].peak_allocated_bytes


def test_a_run_on_speech_scores_what_stock_code_generates(cases, tmp_path):
    case, out = cases["whisper"], tmp_path / "out"
    data, held_out = case.divided()
    job = Job(**JOB | {"eval_data": held_out, "target_lang": "German", "lr": 1e-2, "batch_size": 16, "steps": 1})
    run = loadmaster.train(case.model, data, job, out=out, devices="cpu")
    processor, model = transformers.AutoProcessor.from_pretrained(out), media.load(out)
    examples = case.stock_examples(processor)[TRAINED:]
    assert processor.decode(examples[0]["labels"][0]).startswith("<|de|><|transcribe|><|notimestamps|>it is")
    assert run.evaluations[-1].loss == pytest.approx(media.stock_loss(model, examples).item(), rel=1e-4)
    assert model.generation_config.language == "de"
    generated = model.generate(torch.cat([each["input_features"] for each in examples]), max_new_tokens=28)
    words = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    texts = [" ".join(words(text).split()) for text in processor.batch_decode(generated, skip_special_tokens=True)]
    expected = 100 * jiwer.wer([words(row["sentence"]) for row in case.rows[TRAINED:]], texts)
    assert command.metrics(out)[-1]["eval_wer"] == pytest.approx(expected)
    assert run.plan.devices[0].peak_allocated_bytes == pytest.approx(run.devices[0].peak_bytes, rel=0.05)

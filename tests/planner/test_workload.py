"""Examples of several sequences, as the planner sees them."""

import pytest

from loadmaster import Job
from loadmaster.data.batching.division import Batching
from loadmaster.planner.profile.workload import Workload
from tests.data.helpers import Prepared
from tests.support import tiny

PACKED = Batching(
    packed=True, encoder_decoder=False, pad_id=0, max_tokens=512, pass_tokens=50, label_cost=0.1, attention_span=5000
)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    rows = [tiny.reasoned_chat(number, 1 if number % 20 else 20) for number in range(400)]
    data = tiny.write_jsonl(folder / "d.jsonl", rows)
    return Prepared(data, folder, tiny.tokenizer(tiny.FORGETFUL_TEMPLATE), max_length=8000).train


@pytest.mark.parametrize("seed", range(5))
def test_a_few_long_conversations_do_not_make_the_time_a_matter_of_luck(examples, seed):
    workload = Workload.of_examples(Job(max_length=8000, seed=seed), examples, None, False, whole_micro_batches=False)
    load = workload.load(PACKED, [1, 1], 4096)
    planned_tokens = (load.passes * load.size).sum(axis=1).mean() * workload.typical.inputs
    assert planned_tokens == pytest.approx(examples.input_lengths.sum() / 25, rel=0.25)


def test_a_stock_loop_runs_each_conversation_once(examples):
    workload = Workload.of_examples(Job(max_length=8000), examples, None, False, whole_micro_batches=True)
    assert workload.step_tokens == examples.input_lengths[examples.bounds[1:] - 1].sum() / 25

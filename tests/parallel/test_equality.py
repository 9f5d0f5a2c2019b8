"""Sharded and staged training equals a plain loop on one device, and its result opens with stock code."""

import functools

import pytest
import torch

from tests.parallel import matrix
from tests.support import media, plain
from tests.support.ranks import on_ranks
from tests.support.tuned import Case, Rank

pytestmark = pytest.mark.xdist_group("engines")  # The ranks start once for the whole file.

_IDS = list(range(5, 261, 9))
_ROWS = {"embed_tokens": _IDS, "lm_head": _IDS[:1]}  # The second rank has no shard of one row.
# name: (model, layout, method, the rest of the trial). Every pair of a layout, a method and a model meets.
TWO = {
    f"{layout}-{method}-{model}": (model, layout, method, {})
    for row, layout in enumerate(matrix.LAYOUTS[1:])
    for column, model in enumerate(matrix.MODELS)
    for method in [matrix.METHODS[(row + column) % 3]]
} | {
    "unused experts": ("switch-sparse", "zero3", "full", {}),
    "zero3 recomputed": ("gpt2", "zero3", "qlora", {"overrides": {"recompute": "all"}}),
    "zero2 in one pass": ("bart", "zero2", "full", {"overrides": {"micro_batch": None}}),
    "sharded adapter of the head": (
        "llama-untied",
        "zero3",
        "lora",
        {"lora": {"target_modules": ["lm_head", "q_proj"]}},
    ),
    "staged adapter of the head": ("llama-untied", "pipeline", "lora", {"lora": {"target_modules": ["lm_head"]}}),
    "sharded rows": ("llama-untied", "zero3", "qlora", {"lora": {"trainable_token_indices": _ROWS}}),
    "tied rows across stages": ("gemma2-capped", "pipeline", "lora", {"lora": {"trainable_token_indices": _IDS}}),
    "tied across stages": ("gemma2-capped", "pipeline", "full", {"overrides": {"recompute": "all"}}),
    "cut in the encoder": ("t5", "pipeline", "full", {"cuts": [1]}),
    "cut in the decoder": ("m2m100", "pipeline", "full", {"cuts": [3]}),
    "the head alone": ("qwen2", "pipeline", "lora", {"cuts": [2]}),
    "fewer passes than stages": ("mamba-recurrent", "pipeline", "full", {"overrides": {"micro_batch": None}}),
}
FOUR = {
    "zero3": ("llama-tied", "zero3", "qlora", {}),
    "shards inside nodes": ("t5", "zero2", "full", {"replicas": 2}),
    "four stages": ("t5", "pipeline", "full", {}),
    "stages and replicas": ("llama-tied", "pipeline", "full", {"replicas": 2}),
    "sharded stages, tied": ("llama-tied", "zero3", "full", {"pipeline": 2}),
    "sharded stages, 4-bit": ("llama-untied", "zero2", "qlora", {"pipeline": 2, "overrides": {"recompute": "all"}}),
    "sharded stages that generate": ("t5", "zero3", "lora", {"pipeline": 2}),
    "sharded stages with unused experts": ("switch-sparse", "zero2", "full", {"pipeline": 2}),
    "sharded stages and the head alone": ("qwen2", "zero3", "full", {"pipeline": 2, "cuts": [2]}),
    "replicas with unused experts": ("switch-sparse", "pipeline", "full", {"replicas": 2}),
}


@pytest.fixture(scope="module")
def trained(model_folder, tmp_path_factory):
    @functools.cache
    def on(ranks):
        trials = {
            name: matrix.trial(model_folder(model), tmp_path_factory.mktemp("trial"), layout, method, ranks, **rest)
            for name, (model, layout, method, rest) in {2: TWO, 4: FOUR}[ranks].items()
        }
        return trials, on_ranks(ranks, matrix.run, trials)

    return on


@pytest.mark.parametrize(("ranks", "name"), [*((2, name) for name in TWO), *((4, name) for name in FOUR)])
def test_it_equals_one_device(ranks, name, trained):
    trials, results = trained(ranks)
    matrix.check(trials[name], results[name])


def _losses(trial, rank, ranks):
    worker = Rank(trial.case, rank, ranks)
    worker.stepper.update.scaler.factor *= 2.0**30 if trial.case.job.precision == "fp16-mixed" else 1
    outcomes = []
    for number in range(40):
        torch.manual_seed(100 * number + rank)
        outcomes.append(worker.stepper.step(worker.shares[0]))
        if sum(bool(each.grad_norm.isfinite()) for each in outcomes) == 4:
            break
    return [(each.loss.item(), each.grad_norm.item()) for each in outcomes]


def _new_adapter(trial, rank, ranks):
    trial.case.job = trial.case.job.__class__(**vars(trial.case.job) | {"adapter": None})
    return Rank(trial.case, rank, ranks).train()


@pytest.mark.parametrize("layout", ["zero3", "pipeline"])
def test_low_precision_and_layerdrop(layout, model_folder, tmp_path):
    llama, dropping = model_folder("llama-tied"), model_folder("m2m100", encoder_layerdrop=0.5, decoder_layerdrop=0.5)
    trials = {
        f"{precision} {method}": matrix.trial(llama, tmp_path / method / precision, layout, method, precision=precision)
        for precision, method in [
            ("bf16-mixed", "full"),
            ("bf16", "lora"),
            ("fp16-mixed", "full"),
            ("bf16-mixed", "qlora"),
        ]
    }
    positions = matrix.trial(model_folder("m2m100"), tmp_path / "table", layout, "full", precision="bf16-mixed")
    results = on_ranks(
        2,
        _losses,
        trials
        | {"a table of positions": positions, "layerdrop": matrix.trial(dropping, tmp_path, layout, "full", lr=0)},
    )
    for name, trial in trials.items():
        exact = Rank(type(trial.case)(llama, {"method": trial.case.job.method, "adapter": trial.case.job.adapter}))
        expected = exact.stepper.step(exact.shares[0])
        loss, norm = results[name][1][-4]  # An fp16 overflow on any rank has skipped the step on all.
        assert loss == pytest.approx(expected.loss.item(), rel=0.02), name
        assert norm == pytest.approx(expected.grad_norm.item(), rel=0.1), name
    assert results["a table of positions"][0][0][0] == pytest.approx(positions.case.plain().losses[0], rel=0.02)
    assert len(results["fp16-mixed full"][0]) > 4
    assert len({loss for loss, _ in results["layerdrop"][0]}) > 2


def test_new_adapters_and_rows_do_not_depend_on_the_layout(model_folder, tmp_path):
    def trial(layout, model, method):
        return matrix.trial(model_folder(model), tmp_path / layout / model, layout, method, add_tokens="<a>,</a>,<s>")

    jobs = [("llama-tied", "lora"), ("llama-untied", "full")]
    trials = {(layout, *job): trial(layout, *job) for layout in ("ddp", "zero3", "pipeline") for job in jobs}
    alone = {job: _new_adapter(trial("single", *job), 0, 1) for job in jobs}
    for name, results in on_ranks(2, _new_adapter, trials).items():
        plain.assert_equal(results[0], alone[name[1:]])


def _trained_names(trial, rank, ranks):
    return set(Rank(trial.case, rank, ranks).whole(lambda weight: weight))


def test_a_pipeline_keeps_weights_that_no_stage_reads(tmp_path):
    model = media.save_model("gemma3", tmp_path / "model")
    whole = plain.load(model)
    blocks = [name for name, module in whole.named_modules() if module in set(whole.get_decoder().layers)]
    case = Case(
        model, overrides={"layout": "pipeline"}, stages={blocks[0]: 0} | dict.fromkeys(blocks[1:], 1), replicas=1
    )
    (names, _) = on_ranks(2, _trained_names, {"text": matrix.Trial(case, tmp_path)})["text"]
    assert names == set(plain.trainable(whole)) and any("vision" in name for name in names)

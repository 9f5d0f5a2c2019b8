"""On real gloo ranks, training equals a plain padded loop on one device."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from tests.support import plain, tiny
from tests.support.tuned import Case, Rank

pytestmark = pytest.mark.xdist_group("ddp")  # The ranks start once for the whole file.

OTHERS = ["lora", "lora-recomputed", "one-pass"]


def _train_all(rank, ranks, cases, folder):
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", ranks), rank=rank, world_size=ranks)
    results = {}
    for name, case in cases.items():
        worker = Rank(case, rank, ranks)
        reductions = []

        def count(state, bucket, reductions=reductions):
            reductions.append(bucket.index())
            return default_hooks.allreduce_hook(state, bucket)

        worker.engine.parallel_model.training_root.register_comm_hook(None, count)
        results[name] = {
            "trace": worker.train(),
            "idle": [not share.counted for share in worker.shares],
            "passes": [len(share.micro_batches) for share in worker.shares],
            "reductions": reductions.count(0),
            "weights": {key: each.detach() for key, each in plain.trainable(worker.model).items()},
        }
    torch.save(results, Path(folder, f"{rank}.pt"))
    dist.barrier()
    dist.destroy_process_group()


def _on_ranks(ranks, cases, folder):
    torch.multiprocessing.spawn(_train_all, (ranks, cases, folder), nprocs=ranks)
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(ranks)]


@pytest.fixture(scope="module")
def cases(model_folder, tmp_path_factory):
    llama = model_folder("llama-tied")
    adapter = {"adapter": plain.save_adapter(llama, tmp_path_factory.mktemp("adapter"))}
    return {name: Case(model_folder(name), overrides={"micro_batch": 1}) for name in tiny.ARCHITECTURES} | {
        "lora": Case(llama, adapter),
        "lora-recomputed": Case(llama, adapter, {"recompute": "all", "micro_batch": 1}),
        "one-pass": Case(llama, overrides={}),
        "new-adapter": Case(llama, {"method": "lora", "seed": 7}),
        "layerdrop": Case(model_folder("m2m100", encoder_layerdrop=0.5, decoder_layerdrop=0.5)),
    }


@pytest.fixture(scope="module")
def two_ranks(cases, tmp_path_factory):
    return _on_ranks(2, cases, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", [*tiny.ARCHITECTURES, *OTHERS])
def test_two_ranks_equal_the_plain_loop(name, cases, two_ranks):
    reference = cases[name].plain()
    for results in two_ranks:
        plain.assert_equal(results[name]["trace"], reference)
    assert sum(results[name]["idle"][-1] for results in two_ranks) == 1


def test_a_new_adapter_does_not_depend_on_the_ranks(cases, two_ranks):
    plain.assert_equal(two_ranks[1]["new-adapter"]["trace"], Rank(cases["new-adapter"]).train())


@pytest.mark.parametrize("name", ["new-adapter", "layerdrop", "switch-sparse"])
def test_replicas_stay_identical(name, two_ranks):
    assert plain.distance(*(results[name]["weights"] for results in two_ranks)) == 0


def test_gradients_are_reduced_once_a_step(two_ranks):
    result = two_ranks[0]["llama-tied"]
    assert max(result["passes"]) > 1
    assert result["reductions"] == 1 + len(result["passes"])  # The first step's gradient is taken twice.


def test_some_experts_really_go_unused(cases, two_ranks):
    trace = two_ranks[0]["switch-sparse"]["trace"]
    assert set(trace.first_gradients) < set(trace.changes)


def test_three_ranks(cases, tmp_path):
    chosen = {name: cases[name] for name in ("llama-untied", "t5")}
    results = _on_ranks(3, chosen, tmp_path)
    for name, case in chosen.items():
        plain.assert_equal(results[2][name]["trace"], case.plain())

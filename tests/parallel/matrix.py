"""Layout × method × architecture on real ranks, each against a plain loop on one device.

    python -m tests.parallel.matrix

runs all of it, on 2 and 4 ranks. The test suite runs a subset in which every pair of choices meets.
"""

import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.distributed.fsdp import FSDPModule

from loadmaster.models.quantization import keep_trainable_format, nf4_config
from loadmaster.models.skeleton import find_stacks
from loadmaster.parallel.collectives import gather
from loadmaster.training.evaluation import Evaluator
from loadmaster.training.saving import save_from
from tests.support import plain, tiny
from tests.support.ranks import on_ranks
from tests.support.tuned import Case, Rank

LAYOUTS = ("ddp", "zero2", "zero3", "offload", "pipeline")
METHODS = ("full", "lora", "qlora")
MODELS = ("llama-tied", "llama-untied", "t5", "mixtral")


@dataclass
class Trial:
    case: Case
    out: Path


def trial(model, out, layout, method, ranks=2, cuts=None, replicas=None, overrides=None, pipeline=1, **job):
    """`cuts` are the numbers of blocks in the stages but the last; by default they are as even as can be."""
    out.mkdir(parents=True, exist_ok=True)
    if method != "full":
        job["adapter"] = plain.save_adapter(model, out / "adapter", **job.pop("lora", {}))
    overrides = (
        {"micro_batch": 1, "layout": layout}
        | ({"layout": "zero3", "offload": True} if layout == "offload" else {})
        | (overrides or {})
    )
    stages = None
    if layout == "pipeline" or pipeline > 1:
        blocks = [
            f"{name}.{place}" for name, stack in find_stacks(plain.load(model)).items() for place in range(len(stack))
        ]
        count = pipeline if pipeline > 1 else ranks // (replicas or 1)
        ends = np.cumsum(cuts or [max(1, len(blocks) // count)] * (count - 1))
        stages = {name: int(np.searchsorted(ends, place, "right")) for place, name in enumerate(blocks)}
        replicas = replicas or 1
    return Trial(
        Case(model, {"method": method} | job, overrides, stages=stages, replicas=replicas, pipeline=pipeline), out
    )


def run(trial, rank, ranks):
    worker = Rank(trial.case, rank, ranks)
    engine, trace = worker.engine, worker.train()
    (trial.out / "tokenizer").mkdir(exist_ok=True)
    save_from(engine, trial.out / "tokenizer", trial.out / "result", trial.out)
    gather(None)
    result = {
        "trace": trace,
        "norm": worker.first_norm,
        "held_bytes": engine.weights.held_bytes(),
        "groups": sum(isinstance(module, FSDPModule) for module in engine.model.modules()),
        "trained": list(engine.parameters),
        "loss": Evaluator(engine, worker.feed, None, lambda: None).evaluate(0, lambda: None).loss,
    }
    if trial.case.config.is_encoder_decoder:
        engine.model.eval()
        inputs = prompt(worker.feed.rank)
        result["generated"] = worker.feed.rank, engine.generate(**inputs)
    return result


def prompt(replica):
    """Replicas finish at unlike times."""
    ids = torch.arange(10, 22).view(2, 6) + replica
    return {"input_ids": ids, "max_new_tokens": 4 + replica, "num_beams": 2, "do_sample": False, "min_new_tokens": 3}


def check(trial, results):
    case = trial.case
    options = (
        {"quantization_config": nf4_config(torch.float32), "device_map": "cpu"} if case.job.method == "qlora" else {}
    )
    reference = case.plain(**options)
    norm = torch.nn.utils.get_total_norm(reference.first_gradients.values()).item()
    for result in results:
        plain.assert_equal(result["trace"], reference)
        assert result["norm"] == pytest.approx(norm, rel=1e-4)

    whole = plain.load(case.model, case.job.adapter, **options)
    before = plain.trainable(whole)
    saved = trial.out / "result"
    opened = plain.load(saved) if case.job.method == "full" else plain.load(case.model, saved, **options)
    changes = {name: each.detach() - before[name].detach() for name, each in plain.trainable(opened).items()}
    assert plain.distance(changes, reference.changes) < 1e-2
    if options:
        keep_trainable_format(opened)
    with torch.no_grad():
        assert results[0]["loss"] == pytest.approx(plain.loss_of(opened.eval(), case.examples()).item(), rel=1e-4)
    for replica, generated in (result["generated"] for result in results if "generated" in result):
        assert generated.tolist() == opened.generate(**prompt(replica)).tolist()

    layout, whole_bytes = case.overrides["layout"], sum(each.nbytes for each in (*whole.parameters(), *whole.buffers()))
    if case.pipeline > 1:
        blocks = sum(
            each.nbytes for name, each in whole.named_parameters() if any(f"{b}." in name for b in case.stages)
        )
        for rank, result in enumerate(results):
            stages = {stage for name, stage in case.stages.items() for each in result["trained"] if f"{name}." in each}
            assert stages <= {rank // 2} and result["groups"] == list(case.stages.values()).count(rank // 2)
            assert result["held_bytes"] < whole_bytes - 0.5 * blocks
    elif layout.startswith("zero"):
        parts = len(results) // (case.replicas or 1)
        assert all(result["groups"] > 1 and result["held_bytes"] < 1.1 * whole_bytes / parts for result in results)
    elif layout == "pipeline":
        count = len(results) // case.replicas
        for rank, result in enumerate(results):
            blocks = {stage for name, stage in case.stages.items() for each in result["trained"] if f"{name}." in each}
            assert blocks <= {rank % count} and result["held_bytes"] < whole_bytes


def main():
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        deeper = {"num_hidden_layers": 4}
        models = {name: tiny.save_model(name, Path(folder, name), **{} if name == "t5" else deeper) for name in MODELS}
        for ranks, replicas in ((2, None), (4, None), (4, 2)):
            trials = {}
            for layout, method, name in itertools.product(LAYOUTS[bool(replicas) :], METHODS, MODELS):
                label = f"{ranks} ranks, {layout}{' × 2' * bool(replicas)}, {method}, {name}"
                trials[label] = trial(models[name], Path(folder, label), layout, method, ranks, replicas=replicas)
            for label, results in on_ranks(ranks, run, trials).items():
                check(trials[label], results)
                print(f"equal: {label}", flush=True)


if __name__ == "__main__":
    from tests.parallel import matrix  # So that the ranks find `run` by its name.

    matrix.main()

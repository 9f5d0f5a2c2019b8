"""One device's part of a selftest, in a worker: its links, its rates, and each kernel against plain PyTorch."""

import copy
import json
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from loadmaster.config.job import Job
from loadmaster.config.plan import Plan, read_plan
from loadmaster.config.precision import PRECISIONS, Precision
from loadmaster.data.batching.collation import dummy_batch
from loadmaster.kernels.attention import attend_per_document, avoid_cudnn_attention
from loadmaster.kernels.checks import Checks, KernelTarget, require_close, sample
from loadmaster.kernels.compat import compiler_is_off
from loadmaster.kernels.compiling import start_compiling
from loadmaster.kernels.lora import check_adapters
from loadmaster.kernels.registry import OPTIMIZATIONS, PACKING, apply_kernels, packed_kernel
from loadmaster.launch.heartbeat import tick
from loadmaster.models.lora import add_lora, cast_trainable
from loadmaster.models.skeleton import find_blocks
from loadmaster.parallel.collectives import gather
from loadmaster.tasks import sft
from loadmaster.tasks.objective import Objective
from loadmaster.training.process_group import check_links, join
from loadmaster.training.selftest.models import ModelSize, build_model
from loadmaster.training.selftest.results import PLAN_FILE

_KERNEL_MODEL = ModelSize(width=256, blocks=2, vocabulary=512, length=0)
_LENGTHS = (150, 3, 41)
_MIN_TIMED_SECONDS = 0.02  # Work grows until it takes this long, so that launching it does not count.
_MAX_SIDE = 8192  # Of a matrix that is multiplied.
_MIN_MOVED_ELEMENTS, _MAX_MOVED_ELEMENTS = 2**22, 2**26
_TIMINGS = 5


def result_file(folder: Path, rank: int) -> Path:
    return folder / f"device-{rank}.json"


def try_device(folder: Path, rank: int) -> None:
    plan = read_plan(folder / PLAN_FILE)
    device = join(plan, rank, str(folder / "rendezvous"))
    check_links(plan, rank, device)
    found: dict[str, Any] = {"kernels": _kernels(plan, rank, device)}
    found["overhead"] = _overhead(plan, rank, device)  # A CPU worker would keep the memory of what is timed next.
    found["rates"] = _rates(plan, device)
    result_file(folder, rank).write_text(json.dumps(found))
    gather(None)


def _overhead(plan: Plan, rank: int, device: torch.device) -> dict[str, int]:
    """Measure what this process holds besides tensors: of host RAM that is not a file's, and of its GPU."""
    memory = psutil.Process().memory_info()
    found = {"host_bytes": memory.rss - memory.shared}
    if device.type == "cuda":
        free_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        found["gpu_bytes"] = plan.devices[rank].free_bytes - free_bytes
    return found


def _rates(plan: Plan, device: torch.device) -> dict[str, float]:
    """Measure what the best products, copies and all-reduces reach, in TFLOP/s and GB/s."""

    def products(dtype: torch.dtype) -> float:
        def at(side: int) -> tuple[Callable[[], object], float]:
            matrix = torch.randn(side, side, dtype=dtype, device=device)
            return lambda: matrix @ matrix, 2 * side**3 / 1e12

        return _best_rate(at, 512, _MAX_SIDE, device)

    def copies(elements: int) -> tuple[Callable[[], object], float]:
        origin, destination = (torch.ones(elements, device=device) for _ in range(2))
        return lambda: destination.copy_(origin), 2 * origin.nbytes / 1e9

    def reductions(elements: int) -> tuple[Callable[[], object], float]:
        values = torch.zeros(elements, device=device)
        return lambda: dist.all_reduce(values), 2 * (1 - 1 / plan.processes) * values.nbytes / 1e9

    gather(None)
    rates = {
        "fp32_tflops": products(torch.float32),
        "memory_gbps": _best_rate(copies, _MAX_MOVED_ELEMENTS // 4, _MAX_MOVED_ELEMENTS, device),
    }
    if (compute := PRECISIONS[plan.precision].compute) != torch.float32:
        rates["half_tflops"] = products(compute)
    if plan.processes > 1:
        rates["link_gbps"] = _best_rate(reductions, _MIN_MOVED_ELEMENTS, _MAX_MOVED_ELEMENTS, device)
    return rates


def _best_rate(
    at: Callable[[int], tuple[Callable[[], object], float]], size: int, max_size: int, device: torch.device
) -> float:
    """Time ever larger work, on all ranks at once as in training. `at` gives work of some size, and its amount."""

    def seconds(run: Callable[[], object]) -> float:
        tick()
        started = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - started

    while True:
        run, amount = at(size)
        seconds(run)  # The first call chooses a kernel.
        best = min(seconds(run) for _ in range(_TIMINGS))
        if max(gather(best)) >= _MIN_TIMED_SECONDS or size >= max_size:
            return amount / best
        size *= 2


def _kernels(plan: Plan, rank: int, device: torch.device) -> dict[str, str | None]:
    precision, checks = PRECISIONS[plan.precision], Checks(device)
    model = _adapted_model(precision).to(device)
    plain = copy.deepcopy(model)
    target = KernelTarget(find_blocks(model), precision, plan.devices[rank].capability)
    if target.is_gpu:
        avoid_cudnn_attention()
    apply_kernels(model, OPTIMIZATIONS, target, checks)
    attend_per_document(model.config, packed_kernel(model, OPTIMIZATIONS, target, checks))
    if find_spec("bitsandbytes"):
        checks.passes("fused-lora on 4-bit weights", lambda: check_adapters(True, precision, device))
    expected = _loss_and_gradient(Objective(plain, sft.TASK, (), precision, device))

    def whole_step() -> None:
        found = _loss_and_gradient(Objective(model, sft.TASK, OPTIMIZATIONS, precision, device))
        require_close(found, expected, precision.compute)

    checks.passes("a packed step with the chunked loss", whole_step)
    if rank == 0 and plan.devices[rank].has_bf16 and not compiler_is_off():
        start_compiling(checks)
        checks.passes("the compiled step", whole_step)
    return checks.outcomes


def _adapted_model(precision: Precision) -> Any:
    job = Job(lora_rank=8, lora_alpha=16, lora_dropout=0)
    model = add_lora(build_model(_KERNEL_MODEL, precision.compute), job)
    cast_trainable(model, precision.trainable)
    for seed, weight in enumerate(each for each in model.parameters() if each.requires_grad):
        weight.data = sample(*weight.shape, dtype=weight.dtype, seed=seed) / 32  # Half of them start at zero.
    return model.train()


def _loss_and_gradient(objective: Objective) -> list[torch.Tensor]:
    model, loss_scale = objective.model, torch.ones((), device=objective.device)
    model.zero_grad()
    loss = objective(dummy_batch(model.config, PACKING in objective.optimizations, _LENGTHS), loss_scale)
    loss.backward(loss_scale)
    return [loss.detach(), torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])]

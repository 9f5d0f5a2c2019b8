"""Faults of the GPUs themselves: taken by others, or too old for the job."""

import re
from collections import Counter
from collections.abc import Iterator

from loadmaster.config.devices import AMPERE, Device, is_taken, size
from loadmaster.diagnose.commands.configs import text_at
from loadmaster.diagnose.commands.flags import is_true
from loadmaster.diagnose.context import LaunchContext
from loadmaster.diagnose.fault import WARNING, Edit, Evidence, Fault, Problem, Symptom, severity_if
from loadmaster.diagnose.logs.excerpt import Excerpt
from loadmaster.diagnose.logs.oom import OUT_OF_MEMORY_CUE, read_oom
from loadmaster.diagnose.logs.smi import GpuRow, Process, Table
from loadmaster.diagnose.scripts.values import ScriptCall, dtype_of
from loadmaster.diagnose.secrets import quoted

_NO_ROOM = 0.1  # The free share of a GPU below which no training fits.
_SERVERS = re.compile(r"ollama|vllm|llama-server|sglang|tritonserver|text-generation|miner", re.IGNORECASE)
_PRECISION = "ACCELERATE_MIXED_PRECISION"  # `accelerate launch` overwrites it.
_DTYPES = ("dtype", "torch_dtype", "bnb_4bit_compute_dtype", "mixed_precision", "param_dtype", "precision", "amp_dtype")


def busy_gpu(context: LaunchContext, gpu: Device) -> Problem:
    free = [str(each[0].index) for each in context.target.gpus if each and not is_taken(each[0])]
    return Problem(
        f"{gpu} has only {size(gpu.free_bytes)} of {size(gpu.capacity_bytes)} free; "
        f"{context.target.processes_on(gpu) or 'another process'} holds the rest.",
        f"use the free GPUs, {','.join(free)}; `loadmaster launch` chooses them." if free else "",
        severity_if(gpu.free_bytes < gpu.capacity_bytes * _NO_ROOM),
    )


def _busy(context: LaunchContext) -> Iterator[Problem]:
    if context.runs_here:
        yield from (busy_gpu(context, gpu) for gpu in context.used if is_taken(gpu))


def _taken_in_log(excerpt: Excerpt) -> Problem | None:
    oom = read_oom(excerpt)
    if not oom.capacity or (oom.foreign_bytes or 0) < oom.capacity / 2 or oom.is_crowded:
        return None
    holders = ", ".join(f"process {pid} has {text}" for pid, text, _ in oom.others[:8])
    return Problem(
        f"Other processes hold {size(oom.foreign_bytes or 0)} of GPU {oom.gpu}'s {oom.texts['capacity']}"
        f"{f' ({holders})' if holders else ''}, and this one had allocated only "
        f"{oom.texts.get('allocated', 'the rest')}."
    )


def foreign_process_on(table: Table, gpu: GpuRow) -> Process | None:
    """Find a process that has most of a GPU, and is not part of the job that the rest of the table shows."""
    largest = max(table.on(gpu), key=lambda process: process.used_mib, default=None)
    if largest is None or not 0 < gpu.total_mib / 2 <= largest.used_mib:
        return None
    rest = [each for each in table.processes if each.computes and each.pid != largest.pid]
    usual = next((name for name, _ in Counter(each.name for each in rest).most_common(1)), largest.name)
    spanning = [each for each in table.on(gpu) if each is not largest and len(table.of(each.pid)) > 1]
    alone = len(table.of(largest.pid)) == 1
    unrelated = all(abs(each.pid - largest.pid) > 1000 for each in rest)
    shared = len(table.on(gpu)) > 1 or usual != largest.name or gpu.utilisation == 0
    return largest if _SERVERS.search(largest.name) or (alone and unrelated and (shared or spanning)) else None


def _taken_in_table(table: Table) -> Iterator[Problem]:
    for gpu in table.gpus:
        if process := foreign_process_on(table, gpu):
            yield Problem(
                f"{gpu}, and {process.used_mib:,} MiB of that is process {process.pid} ({quoted(process.name)}).",
                severity=WARNING,
            )
            return


_EXCLUSIVE = "The GPU would not take this process: another holds it in exclusive mode, or has filled it."

BUSY_DEVICE = Fault(
    code="busy-device",
    summary="A chosen GPU is mostly taken by another process.",
    fix="use another GPU, or stop that process if it is yours; `loadmaster launch --wait` waits for free GPUs.",
    check=_busy,
    symptoms=(
        Symptom(OUT_OF_MEMORY_CUE, _taken_in_log),
        Symptom(
            r"Free memory on device (?:cuda:\d+ )?\((?P<free>[\d.]+)/(?P<total>[\d.]+) GiB\) on startup is less",
            "Only {free} of the GPU's {total} GiB were free when this process started.",
        ),
        Symptom("is/are busy or unavailable", _EXCLUSIVE),
        Symptom("all CUDA-capable devices are busy or unavailable", _EXCLUSIVE),
        Symptom(
            "CUDA error: out of memory",
            "The GPU was too full to start CUDA on, before this process had put anything there.",
            within=r"(set_device|_cuda_setDevice|_cuda_init|cudaMemGetInfo|mem_get_info)[^\n]*\n[^\n]*$",
        ),
    ),
    table=_taken_in_table,
    causes=("out-of-memory",),
)


def _leaves_gpus_alone(call: ScriptCall | None) -> bool:
    if call is None or call.last != "autocast":
        return False
    return call.keywords.get("enabled") is False or call.given(0, "device_type") == "cpu" or ".cpu." in call.name


def _bf16_requests(context: LaunchContext) -> Iterator[tuple[str, ScriptCall | None, bool, Edit | None]]:
    """Yield each request for bf16: its origin and call, whether it is certain, and an edit that drops it."""
    precision = context.launch.precision
    if precision and precision.value == "bf16":
        yield precision.origin, None, True, Edit(flags={precision.flag or "": "fp16"})
    elif context.launch.launcher != "accelerate" and context.command.environment.get(_PRECISION) == "bf16":
        yield f"{_PRECISION}=bf16", None, not context.given("fp16"), Edit(variables={_PRECISION: "fp16"})
    for each in context.given("bf16", "bf16_full_eval") + context.given(*_DTYPES):
        if (
            (each.name.startswith("bf16") and is_true(each.value))
            or dtype_of(each.value) == "bfloat16"
            or each.value in ("bf16-mixed", "bf16-true")
        ) and not _leaves_gpus_alone(each.call):
            flag = context.options[each.name].flag if each.name in context.options else None
            half = str(each.value).replace("bfloat16", "float16").replace("bf16-", "16-").replace("bf16", "fp16")
            swap: dict[str, str | None] = {flag or "": half}
            if each.name == "bf16":
                swap = {flag or "": None, "--fp16": ""}
            by_flag = flag and not each.call and each.name != "bf16_full_eval"
            origin = each.origin if each.call is None else f"{each.name} in {each.origin}"
            yield origin, each.call, each.certain, Edit(arguments=swap) if by_flag else None
    for call in context.calls:
        casts = call.last in {"to", "autocast", "set_default_dtype"} and "bfloat16" in map(dtype_of, call.arguments)
        if (casts or call.last == "bfloat16") and not _leaves_gpus_alone(call):
            yield context.origin(call), call, call.certain, None
    if context.deepspeed:
        config, name = context.deepspeed
        if is_true(text_at(config, "bf16", "enabled") or text_at(config, "bfloat16", "enabled")):
            yield f"bf16.enabled in {name}", None, True, None
    if not context.given("bf16", "fp16"):
        for call in context.calls:
            if re.fullmatch(r"trl\.(SFT|DPO|GRPO|KTO|Reward|RLOO)Config", call.name) and not call.open_ended:
                yield f"the default of {call.last}", call, False, None


def _bf16(context: LaunchContext) -> Iterator[Problem]:
    old = [gpu for gpu in context.used if (gpu.capability or AMPERE) < AMPERE]
    requests = list(_bf16_requests(context)) if old else []
    if requests:
        edits = [edit for *_, edit in requests if edit]
        yield Problem(
            f"bf16 is asked for ({'; '.join(dict.fromkeys(request[0] for request in requests[:4]))}), but {old[0]} has "
            f"compute capability {old[0].capability}, and bf16 needs {AMPERE}. It fails there, or is emulated slowly.",
            severity=severity_if(any(certain for _, _, certain, _ in requests)),
            edit=Edit(
                flags={name: value for edit in edits for name, value in edit.flags.items()},
                arguments={name: value for edit in edits for name, value in edit.arguments.items()},
                variables={name: value for edit in edits for name, value in edit.variables.items()},
            )
            if edits
            else None,
            place=context.place(next(filter(None, (request[1] for request in requests)), None)),
        )


_TOO_OLD = "The run asked for bf16, which needs a GPU of compute capability 8.0 (Ampere) or later."

BF16_UNSUPPORTED = Fault(
    code="bf16-unsupported",
    summary="bf16 on a GPU below compute capability 8.0, such as a T4 or a V100.",
    fix="use fp16. To choose in code, test torch.cuda.get_device_capability()[0] >= 8; "
    "is_bf16_supported() counts emulation, and says True on a T4.",
    check=_bf16,
    symptoms=(
        Symptom("Your setup doesn't support bf16", _TOO_OLD),
        Symptom("bf16 mixed precision requires", _TOO_OLD),
        Symptom("does not support bfloat16", _TOO_OLD, unless="compilation natively|(?i:mps|cpu) does not"),
        Symptom("Type bf16 is not supported", _TOO_OLD),
        Symptom("Bfloat16 is only supported on GPUs with compute capability", _TOO_OLD),
        Symptom("does not support bfloat16 compilation natively", _TOO_OLD, evidence=Evidence.NOTICE),
        Symptom("bf16 is only supported on A100", _TOO_OLD),
        Symptom(r"bf16' requires \.target sm_80", _TOO_OLD),
        Symptom("CUBLAS_STATUS_NOT_SUPPORTED", _TOO_OLD, within="CUDA_R_16BF"),
        Symptom("BFloat16 gemm in CUDA requires Ampere", _TOO_OLD),
        Symptom("gemm: not implemented for N3c108BFloat16", _TOO_OLD),
        Symptom("cutlassF: no kernel found to launch", _TOO_OLD),
    ),
)

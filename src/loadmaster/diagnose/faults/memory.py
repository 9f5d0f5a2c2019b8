"""Faults of memory: too little, or in the wrong place."""

import re
from collections.abc import Iterator

from loadmaster.config.devices import size
from loadmaster.diagnose.context import LaunchContext
from loadmaster.diagnose.fault import WARNING, Evidence, Fault, Problem, Symptom, Variant, first_variant, severity_if
from loadmaster.diagnose.faults import placement
from loadmaster.diagnose.faults.gpus import foreign_process_on
from loadmaster.diagnose.logs.excerpt import Excerpt
from loadmaster.diagnose.logs.oom import OUT_OF_MEMORY_CUE, OomMessage, read_oom
from loadmaster.diagnose.logs.smi import GpuRow, Process, Table
from loadmaster.diagnose.scripts.library import chooses_device
from loadmaster.diagnose.scripts.values import ScriptCall

_UNEVEN = 1.5  # The fullest GPU's share over the emptiest's.
_WORTH_EVENING_MIB = 2048
_IDLE_PERCENT, _BUSY_PERCENT = 5, 50
_FRAGMENTED = 0.1  # Of the GPU, reserved and unused.
_DATA = re.compile(r"data|cache|token|feature|example|sample|batch|label|vocab", re.IGNORECASE)  # Saved from the host.
_KILLED_ON_PURPOSE = re.compile(
    r"DUE TO (TIME LIMIT|PREEMPTION)|forcefully exiting via|Received (Signals\.SIG|\d+ death)"
)


def _lands_on_one_gpu(call: ScriptCall, has_own_device: bool) -> tuple[str, bool] | None:
    """Say how the call puts every rank on one GPU, if it does, and whether that is surely a fault."""
    if call.last in {"to", "cuda", "set_device"} and placement.is_fixed_gpu(call.given(0, "device")):
        return "names the same GPU on every rank", call.certain
    if (call.last == "cuda" and not call.arguments and not call.keywords) or (
        call.last == "to" and call.given(0, "device") == "cuda"
    ):
        return (
            None
            if has_own_device
            else ("means GPU 0 on every rank, since nothing has called torch.cuda.set_device", False)
        )
    if call.open_ended:
        return None
    if call.last == "load_adapter" or re.search(r"(^|\.)PeftModel\w*\.from_pretrained$|load_peft_weights$", call.name):
        device = call.keywords.get("torch_device", call.keywords.get("device"))
        if not call.name.startswith("loadmaster.") and (device in (None, "cuda") or placement.is_fixed_gpu(device)):
            return "reads the adapter onto GPU 0 in every rank", False
    if call.name == "torch.load":
        target = call.given(1, "map_location")
        if placement.is_fixed_gpu(target) or (target == "cuda" and not has_own_device):
            return "loads onto the same GPU on every rank", False
        if target is None and not _DATA.search(call.source):
            return "has no map_location, so every rank restores the tensors to the GPU that saved them", False
    if call.last == "load_file" and (
        call.given(1, "device") == "cuda" or placement.is_fixed_gpu(call.given(1, "device"))
    ):
        return "reads the file onto the same GPU in every rank", False
    return None


def _crowded(context: LaunchContext) -> Iterator[Problem]:
    has_own_device = False
    for call in context.calls if context.shares_gpus and context.gpus != [] else ():
        if found := _lands_on_one_gpu(call, has_own_device):
            yield Problem(f"`{call.source}` {found[0]}.", severity=severity_if(found[1]), place=context.place(call))
            return
        has_own_device |= chooses_device(call)


def _crowded_in_log(excerpt: Excerpt) -> Problem | None:
    oom = read_oom(excerpt)
    if not oom.is_crowded:
        return None
    rank = oom.rank or oom.local_rank
    who = f"Rank {rank} ran out of memory on GPU 0" if rank else "GPU 0 ran out of memory"
    holders = ", ".join(f"process {pid} has {text}" for pid, text, _ in oom.others[:8])
    return Problem(
        f"{who}{' while loading' if oom.loading else ''}: every rank uses that GPU, and not only its "
        f"own{f' ({holders})' if holders else ''}."
    )


def _stray_ranks(table: Table, gpu: GpuRow) -> list[Process]:
    """List ranks that are on a GPU which is another's own."""
    here = table.on(gpu)
    owners = [each for each in here if len(table.of(each.pid)) == 1]
    strays = [each for each in here if len(table.of(each.pid)) == 2]
    homes = {other.index for each in strays for other in table.of(each.pid)} - {gpu.index}
    related = any(abs(owner.pid - each.pid) < 1000 for owner in owners for each in strays)
    if related and len(homes) == len(strays):
        return strays
    # Or they are all here, and the other GPUs stand empty.
    together = len(owners) > 1 and max(each.pid for each in owners) - min(each.pid for each in owners) < 100
    empty = sum(not table.on(other) for other in table.gpus)
    return owners[1:] if together and empty >= len(owners) - 1 else []


def _crowded_in_table(table: Table) -> Iterator[Problem]:
    for gpu in table.gpus:
        if strays := _stray_ranks(table, gpu):
            pids = ", ".join(f"{each.pid} ({each.used_mib:,} MiB)" for each in strays)
            yield Problem(
                f"{gpu}. Ranks that should be on other GPUs hold {sum(each.used_mib for each in strays):,} MiB "
                f"of that: {pids}."
            )
            return


CROWDED_FIRST_GPU = Fault(
    code="crowded-first-gpu",
    summary="Every rank also holds memory on GPU 0, from loading an adapter, a checkpoint or an optimizer.",
    fix="give each rank its own device: torch.cuda.set_device(local_rank) first, device_map={'': local_rank}, "
    "and torch_device or map_location ('cpu', or the rank's GPU) when loading.",
    check=_crowded,
    symptoms=(Symptom(OUT_OF_MEMORY_CUE, _crowded_in_log), Symptom("CUDA error: out of memory", _crowded_in_log)),
    table=_crowded_in_table,
    causes=("out-of-memory", "uneven-memory", "busy-device"),
)


def _uneven(table: Table) -> Iterator[Problem]:
    ours = [gpu for gpu in table.gpus if not foreign_process_on(table, gpu) or gpu.utilisation == 0]
    # A container sees no processes, and a few hundred MiB may be a desktop.
    used = [gpu for gpu in ours if table.on(gpu) or gpu.used_mib > 1024]
    fullest = max(used, key=lambda gpu: gpu.share, default=None)
    if fullest is None or len(ours) < 2 or fullest.used_mib < _WORTH_EVENING_MIB:
        return
    if len(used) == 1:
        rest = ", ".join(str(gpu.index) for gpu in ours if gpu is not fullest)
        yield Problem(
            f"{fullest}, and the other GPUs ({rest}) are unused.",
            "start a process for each GPU with `loadmaster launch`, or split the model with `loadmaster.load`.",
            WARNING,
        )
        return
    emptiest = min(used, key=lambda gpu: gpu.share)
    split = any(len(table.of(each.pid)) > 1 for each in table.on(fullest))
    cause = " One process has split its model by the size of its weights, which leaves out activations and logits."
    busy = [gpu for gpu in used if gpu.utilisation is None or gpu.utilisation > _IDLE_PERCENT]
    if fullest.share > _UNEVEN * emptiest.share and fullest.used_mib - emptiest.used_mib > _WORTH_EVENING_MIB:
        message = f"{fullest}, but {emptiest}.{cause if split else ''}"
        yield Problem(message, severity=severity_if(_one_job(table, fullest, emptiest)))
    elif len(busy) == 1 and (busy[0].utilisation or 0) >= _BUSY_PERCENT:
        yield Problem(
            f"{busy[0]}, and the other GPUs hold memory but are idle. The GPUs of a split model take turns.",
            "`loadmaster plan MODEL` finds a layout that keeps every GPU busy.",
            severity_if(split),
        )


def _one_job(table: Table, one: GpuRow, other: GpuRow) -> bool:
    """Say whether two GPUs run one job, by how close their pids are. With no processes listed, assume so."""
    unchecked = [abs(here.pid - there.pid) for here in table.on(one) for there in table.on(other)]
    return min(unchecked, default=0) < 100


UNEVEN_MEMORY = Fault(
    code="uneven-memory",
    summary="One GPU is far fuller than the rest, or only one is busy.",
    fix="load the model with loadmaster.load, which places by training peak; device_map='auto' counts only weights.",
    table=_uneven,
)

_SMALLER = "turn on gradient checkpointing, or lower the batch size or length."
# The first that the traceback holds is the phase, so those that contain others come first.
_PHASES = (
    Variant(
        "resume",
        r"_load_optimizer|_load_from_checkpoint|_load_best_model|deepspeed_load_checkpoint|load_fsdp_|\bload_state\b"
        r"|load_accelerator_state|optim\w*(\.|\.py )load_state_dict|engine\.py load_checkpoint|torch\.load\(",
        "on resume, while a checkpoint was read beside the live model",
        "load the checkpoint with map_location='cpu', or onto each rank's own GPU.",
    ),
    Variant(
        "save",
        r"_save_checkpoint|save_model|save_pretrained|save_state|save_checkpoint|save_fsdp|get_state_dict|[ "
        r".]state_dict[:(]|torch\.save",
        "at save, while the whole model or optimizer was gathered on one GPU",
        "save a sharded state dict, or offload it to the CPU.",
    ),
    Variant(
        "load",
        r"from_pretrained|_load_state_dict_into|load_adapter|set_module_tensor_to_device|dispatch_model"
        r"|_move_model_to_device"
        r"|\b_apply\b|caching_allocator_warmup|prepare_model_for_kbit|prepare_model\b|model\.(to|cuda)\(",
        "at load, while the weights were put on the GPU",
        "load in 4 bits or in bf16, or spread the model over more GPUs.",
    ),
    Variant(
        "gathered logits",
        r"nested_concat|torch_pad_and_concatenate|(?s:(evaluation|prediction)_loop.*(pad_across_processes"
        r"|_gpu_gather|gather_for_metrics))",
        "in evaluation, which keeps the gathered logits of every batch on the GPU",
        "set eval_accumulation_steps, or reduce the logits with preprocess_logits_for_metrics.",
    ),
    Variant(
        "evaluation",
        r"evaluation_loop|prediction_step|\bevaluate\b|\bgenerate\b",
        "in evaluation",
        "lower per_device_eval_batch_size, and set eval_accumulation_steps.",
    ),
    Variant(
        "optimizer",
        r"([/\\]optim[/\\]|optimizer\.step|opt\w*\.step\(|_init_group|_multi_tensor_|exp_avg"
        r"|initialize_optimizer_states|_configure_\w*optimizer)"
        r"(?![\s\S]* (forward|backward):)",
        "in the optimizer step, whose state is several times the size of the trained weights",
        "shard the optimizer with ZeRO or FSDP, use a fused or 8-bit one, or train an adapter.",
    ),
    Variant(
        "logits",
        r"(cross_entropy|ForCausalLMLoss|logits|lm_head|log_softmax|loss_fct|convert_to_fp32)[^\n]*(\n[^\n]*(torch"
        r"|hooks\.py)[^\n]*){0,6}$",
        "at the logits, which take tokens × vocabulary × 4 bytes, several times over",
        "compute the loss in chunks (use_liger_kernel=True, or chunked_loss=True in loadmaster.load), or lower the "
        "batch size or length.",
    ),
    Variant("backward", r"backward", "in the backward pass", _SMALLER),
    Variant("forward", r"forward|training_step|compute_loss", "in the forward pass, on activations", _SMALLER),
    Variant(
        "fragmentation",
        "",
        "through fragmentation",
        "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and keep the batches' shapes alike.",
    ),
)


def _figures(oom: OomMessage) -> str:
    words = {"requested": "{} was asked for", "free": "{} was free", "allocated": "torch had allocated {}"}
    parts = [text.format(oom.texts[name]) for name, text in words.items() if name in oom.texts]
    return f": {', '.join(parts)}" if parts else ""


def _out_of_memory(excerpt: Excerpt) -> Problem:
    oom, phase = read_oom(excerpt), first_variant(_PHASES, excerpt.trace)
    gpu = "A GPU" if oom.gpu is None else f"GPU {oom.gpu}"
    gpu += f" ({oom.texts['capacity']})" if oom.capacity else ""
    message = f"{gpu} ran out of memory{f' {phase.message}' if phase else ''}{_figures(oom)}."
    fix = phase.fix if phase else _SMALLER
    if oom.capacity and oom.idle_bytes > max(oom.bytes("requested") or 0, _FRAGMENTED * oom.capacity):
        idle = oom.texts.get("idle") or size(oom.idle_bytes)
        message += f" The cause is fragmentation: {idle} was reserved but unused, in pieces too small for the request."
        fix = _PHASES[-1].fix
    return Problem(message, f"{fix} `loadmaster plan --stock` says what fits.")


OUT_OF_MEMORY = Fault(
    code="out-of-memory",
    summary="A GPU is full. The finding names the phase.",
    fix=_SMALLER,
    variants=_PHASES,
    symptoms=(
        *(
            Symptom(pattern, _out_of_memory)
            for pattern in (
                OUT_OF_MEMORY_CUE,
                "HIP out of memory",
                "CUDA error: out of memory",
                r"Cuda failure (?:2 )?'out of memory'",
                r"Triton Error \[CUDA\]: out of memory",
                "CUBLAS_STATUS_ALLOC_FAILED",
                "Failed to CUDA calloc",
                "OutOfMemoryError: Allocation on device",
                "CUDA driver error: out of memory",
                "No executable batch size found",
            )
        ),
        Symptom(
            "Some modules are dispatched on the CPU or the disk",
            "The quantized model did not fit the GPUs' free memory at load, so a part was mapped to the CPU.",
            "free the GPUs or add one; `loadmaster plan --stock` says what fits.",
        ),
    ),
)


def _killed(excerpt: Excerpt) -> Problem | None:
    if _KILLED_ON_PURPOSE.search(excerpt.before):
        return None
    loading = re.search(r"Loading (checkpoint shards|weights)", excerpt.before[-6000:])
    when = (
        " It was loading, when each rank holds a whole copy of the model in RAM."
        if loading
        else " Each rank loads a whole copy of the model into RAM."
    )
    rank = re.search(r"local_rank: (\d+)", excerpt.line)
    return Problem(
        f"{f'Rank {rank[1]}' if rank else 'A process'} was killed by signal 9 (SIGKILL), which is how Linux ends "
        f"one when the host's RAM runs out.{when}"
    )


def _shell_said_killed(excerpt: Excerpt) -> Problem | None:
    said = re.search(r"^Killed\s*$|line \d+: +\d+ Killed|task \d+: Killed|\] +Killed |\]Killed\s*$", excerpt.line)
    return _killed(excerpt) if said else None


_RAM = "The host's RAM ran out"

HOST_OUT_OF_MEMORY = Fault(
    code="host-out-of-memory",
    summary="Each rank loads a whole copy into RAM, and the launcher reports signal 9.",
    fix="load straight onto each rank's GPU (device_map={'': local_rank}, dtype=torch.bfloat16); under FSDP set "
    "fsdp_cpu_ram_efficient_loading, and under ZeRO-3 zero3_init_flag; or ask for more RAM.",
    symptoms=(
        *(
            Symptom(pattern, _killed, evidence=Evidence.FOLLOWS)
            for pattern in (
                r"exitcode *: -9\b",
                r"exits with return code = -9\b",
                r"Signal 9 \(SIGKILL\) received",
                r"died with <Signals\.SIGKILL",
                "terminated with signal SIGKILL",
                r"exited on signal 9\b",
                r"exit code 137\b",
                r"exit status 137\b",
                "is killed by signal: Killed",
            )
        ),
        Symptom("Killed", _shell_said_killed, evidence=Evidence.FOLLOWS),
        Symptom(
            r"Detected (?P<count>\d+) oom.kill event",
            f"{_RAM}: Slurm counted {{count}} kill for exceeding the job's --mem.",
        ),
        Symptom(r"Out Of Memory\s", f"{_RAM}: Slurm ended a task for exceeding the job's --mem.", within="srun: error"),
        Symptom(r"ut of memory: Kill(?:ed)? process (?P<pid>\d+)", f"{_RAM}, and Linux killed process {{pid}}."),
        Symptom("OOMKilled", f"{_RAM}, and the container was killed.", unless='OOMKilled"?: ?false'),
        Symptom(
            r"DefaultCPUAllocator: (?:can't allocate|not enough) memory: you tried to allocate (?P<size>\d+)",
            f"{_RAM} when {{size}} bytes were asked for.",
        ),
        Symptom(r"Cannot allocate memory", f"{_RAM}.", within=r"Error", unless="DefaultCPUAllocator|NCCL|ibv_"),
    ),
    causes=("collective-timeout",),
)

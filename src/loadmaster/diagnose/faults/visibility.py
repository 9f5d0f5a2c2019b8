"""Faults in which GPUs a run sees."""

import re
from collections.abc import Iterator

from loadmaster.diagnose.commands.flags import Setting
from loadmaster.diagnose.commands.words import is_known, whole_number
from loadmaster.diagnose.context import VISIBLE, LaunchContext
from loadmaster.diagnose.fault import WARNING, Edit, Evidence, Fault, Problem, Symptom, severity_if
from loadmaster.diagnose.faults import ranks
from loadmaster.diagnose.logs.excerpt import Excerpt
from loadmaster.hardware.visibility import HIDES_ALL

_START_CUDA_ON_IMPORT = {"bitsandbytes", "deepspeed", "unsloth"}


def _entries(setting: str) -> list[str]:
    return [entry.strip() for entry in setting.split(",") if entry.strip()]


def _unknown(context: LaunchContext) -> Iterator[Problem]:
    launch, count = context.launch, len(context.target.gpus)
    if not context.choices or launch.elsewhere or launch.cpu:
        return
    choice = context.choices[-1]
    entries, found = _entries(choice.value), context.resolved(choice.value)

    def listing(gpus: str) -> Edit | None:
        if choice.flag == "--gpu_ids" and "," in gpus:  # accelerate can refuse a list of one.
            return Edit(flags={choice.flag: gpus})
        own = not choice.flag and choice in context.outer_choices
        return Edit(variables={VISIBLE: gpus}) if own and gpus else None

    if launch.launcher == "deepspeed" and not launch.gpu_ids and any(re.match("GPU-|MIG-", each) for each in entries):
        yield Problem(
            f"{choice.origin} names GPUs by id, but the deepspeed launcher reads each entry as a number.",
            "start it with torchrun or `loadmaster launch`, which take ids; or list the GPUs by nvidia-smi's numbers.",
        )
    elif sum(entry.startswith("MIG-") for entry in entries) > 1 and context.multi_rank:
        yield Problem(
            f"{choice.origin} names several MIG instances, between which NCCL cannot communicate.",
            "train on one instance, or on whole GPUs.",
            WARNING,
        )
    elif found is None and len(set(context.listed)) < len(context.listed):
        yield Problem(f"{choice.origin} names a GPU twice, so CUDA shows no GPU at all.")
    elif found is None or choice.value.strip() in HIDES_ALL or choice.flag in {"--num_gpus", "--num_accelerators"}:
        return
    elif context.intended_gpus:
        meant = ",".join(context.intended_gpus)
        yield Problem(
            f"{choice.origin} is not a list of numbers with commas between them, so CUDA shows "
            f"{len(found.devices)} of the {len(context.intended_gpus)} GPUs.",
            f"write {choice.flag or VISIBLE}={meant}.",
            edit=listing(meant),
        )
    elif found.repeated or found.bad or (found.bad == "" and len(entries) > len(found.devices)):
        good = [entry for entry in dict.fromkeys(entries) if context.gpus_of(entry)]
        kept, short = ",".join(good), len(good) < (context.started or 1)
        cause = (
            f"names GPU {found.repeated} twice, so CUDA shows no GPU at all"
            if found.repeated
            else f"names {found.bad or 'an empty entry'!r}, but this machine's GPUs are 0-{count - 1}. CUDA stops at "
            f"the first bad entry, and so shows {len(found.devices)} of the {len(entries)}"
        )
        yield Problem(
            f"{choice.origin} {cause}.",
            f"list each GPU once, by nvidia-smi's numbers, as in {VISIBLE}={kept or 0}.",
            edit=None if found.repeated and short else listing(kept),
        )


def _unexported(context: LaunchContext) -> Iterator[Problem]:
    if VISIBLE in context.command.unexported and not context.launch.gpu_ids:
        yield Problem(
            f"The shell sets {VISIBLE} but does not export it, so the command sees every GPU.",
            f"write `export {VISIBLE}=...`, or put it on the command's own line.",
            WARNING,
        )


def _fixed_ordinal(excerpt: Excerpt) -> Problem | None:
    if not ranks.names_a_fixed_gpu(excerpt):
        return None
    return Problem(
        "The script names a GPU that is not visible (invalid device ordinal).",
        f"count from 0: whatever {VISIBLE} lists, its GPUs become cuda:0, cuda:1 and so on.",
    )


_NONE_VISIBLE = (
    f"No GPU is visible. {VISIBLE} is empty, starts with a GPU that does not exist or repeats one; or "
    "the job has no GPU."
)

UNKNOWN_DEVICE = Fault(
    code="unknown-device",
    summary=f"`{VISIBLE}` names a missing or repeated GPU, or holds UUIDs or MIG ids that the launcher cannot parse.",
    fix=f"compare {VISIBLE} with `nvidia-smi -L`, and list each GPU once.",
    check=_unknown,
    symptoms=(
        Symptom(
            r"invalid literal for int\(\) with base 10: '(?P<id>(?:GPU|MIG)-[\w/-]{1,60})",
            f"{VISIBLE} names a GPU by its id, {{id}}, but this launcher or library reads each entry as a number.",
            "start it with torchrun or `loadmaster launch`, which take ids; or list the GPUs by nvidia-smi's numbers.",
        ),
        Symptom("invalid device ordinal", _fixed_ordinal),
        Symptom("Invalid device id", _fixed_ordinal),
        Symptom("No CUDA GPUs are available", _NONE_VISIBLE),
        Symptom("no CUDA-capable device is detected", _NONE_VISIBLE, unless="failed call to cuInit"),  # TensorFlow's.
        Symptom("ProcessGroupNCCL is only supported with GPUs, no GPUs found", _NONE_VISIBLE),
        Symptom("Unable to proceed, no GPU resources available", _NONE_VISIBLE),
        Symptom(
            "Error 101: invalid device ordinal",
            f"CUDA could not start (error 101), which is how it answers a {VISIBLE} that repeats a GPU.",
        ),
        Symptom(
            r"device (?P<index>\d+) is not visible \(CUDA_VISIBLE_DEVICES=(?P<visible>[^)]{0,200})",
            f"The script asked for device {{index}}, which {VISIBLE}={{visible}} does not hold.",
        ),
        Symptom(
            r"device >= 0 && device < num_gpus",
            f"torch counted more GPUs than CUDA shows: {VISIBLE} has a bad entry, or changed after torch had read it.",
            f"list only GPUs that exist in {VISIBLE}, and set it before the script starts.",
        ),
        Symptom(
            r"Attempting to deserialize object on CUDA device (?P<index>\d+) but torch.cuda.device_count\(\) is "
            r"(?P<count>\d+)",
            "The file was saved from cuda:{index}, but only {count} GPUs are visible.",
            "load it with map_location='cpu'.",
        ),
    ),
)


def _order(context: LaunchContext) -> Iterator[Problem]:
    names = list(dict.fromkeys(gpu[0].name for gpu in context.target.gpus if gpu))
    in_script = [call.given(1, "") for call in context.calls if call.given(0, "") == "CUDA_DEVICE_ORDER"]
    ordered = "PCI_BUS_ID" in [context.command.environment.get("CUDA_DEVICE_ORDER"), *in_script]
    choice = context.choices[-1] if context.choices else None
    if len(names) > 1 and not ordered and context.gpus != [] and not (choice and re.match("GPU-|MIG-", choice.value)):
        meaning = (
            f"{choice.origin} may mean other GPUs than it does to nvidia-smi"
            if choice
            else "cuda:0 may not be nvidia-smi's GPU 0"
        )
        yield Problem(
            f"The GPUs are unlike ({', '.join(names)}), and CUDA numbers the fastest first, so {meaning}.",
            severity=WARNING,
            edit=Edit(variables={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}),
        )


DEVICE_ORDER = Fault(
    code="device-order",
    summary="Unlike GPUs without `CUDA_DEVICE_ORDER=PCI_BUS_ID`, so the numbers differ from nvidia-smi's.",
    fix="set CUDA_DEVICE_ORDER=PCI_BUS_ID.",
    check=_order,
)


def _outside(context: LaunchContext) -> Iterator[Problem]:
    command, choices = context.command, [each for each in context.choices if is_known(each.value)]
    granted = context.inherited.get(VISIBLE)
    in_job = {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"} & set(context.inherited)
    if not choices or context.launch.elsewhere:
        return
    last, outer = choices[-1], choices[0] if VISIBLE in command.environment else None
    if in_job and granted and command.environment.get("SLURM_JOB_ID") == context.inherited.get("SLURM_JOB_ID"):
        outer = Setting(granted, f"the scheduler's {VISIBLE}={granted}")
    chosen = [entry for entry in _entries(last.value) if entry not in HIDES_ALL]
    stray = [entry for entry in chosen if outer and entry not in _entries(outer.value)]
    if outer and stray and is_known(command.environment.get(VISIBLE, "")):
        yield Problem(
            f"{last.origin} replaces {outer.origin}, and does not count within it, so the run takes GPU "
            f"{','.join(stray)}.",
            f"remove {last.flag or 'that setting'}, and let {outer.origin} choose.",
            edit=_without(context, last, outer, len(chosen)),
        )
        return
    allocated = context.allocated
    if allocated and not in_job and chosen and last.flag not in {"--num_gpus", "--num_accelerators"}:
        beyond = [entry for entry in chosen if (whole_number(entry) or 0) >= allocated]
        if beyond or (len(context.target.gpus) > allocated and last.flag):
            yield Problem(
                f"{last.origin} replaces the {allocated} GPUs that Slurm will choose. It names GPUs that "
                f"{'the job cannot see, or that are' if beyond else 'may be'} another job's.",
                f"remove {last.flag or VISIBLE}; Slurm sets {VISIBLE} itself.",
                severity_if(beyond),
                _without(context, last, None, len(chosen)),
            )
    elif allocated and not in_job and len(chosen) > allocated:
        yield Problem(
            f"{last.origin} takes {len(chosen)} GPUs, but Slurm gives {allocated}.",
            edit=_without(context, last, None, 0),
        )


def _without(context: LaunchContext, choice: Setting, outer: Setting | None, count: int) -> Edit | None:
    if not choice.flag:
        return Edit(variables={VISIBLE: None}) if choice in context.outer_choices else None
    if context.launch.launcher != "deepspeed":
        return Edit(
            flags={
                choice.flag: None
                if choice.origin.startswith("--") and "config_file" not in context.launch.flags.given
                else "all"
            }
        )
    return Edit(
        flags={choice.flag: None}, variables={VISIBLE: ",".join(_entries(outer.value)[:count])} if outer else {}
    )


def _overridden(excerpt: Excerpt) -> Problem | None:
    """Report that DeepSpeed ignored the visible GPUs. It says so also when its own choice is the same."""
    used = re.search(r"Setting CUDA_VISIBLE_DEVICES=([\d,]+)", excerpt.after)
    if used and set(_entries(used[1])) <= set(_entries(excerpt.found["visible"])):
        return None
    instead = f", and took GPUs {used[1]}" if used else ""
    return Problem(
        f"deepspeed ignored {VISIBLE}={excerpt.found['visible']} because of --num_gpus, --include or "
        f"--exclude{instead}."
    )


OUTSIDE_ALLOCATION = Fault(
    code="outside-allocation",
    summary="`gpu_ids`, `--include` or `--num_gpus` overrides the visible set, or the scheduler's.",
    fix=f"choose the GPUs in one place: keep {VISIBLE}, and remove --include, --exclude, --num_gpus and gpu_ids.",
    check=lambda context: [*_outside(context), *_unexported(context)],
    symptoms=(
        Symptom(
            r"VISIBLE_DEVICES=(?P<visible>[\w,-]{1,400}):? but ignoring it", _overridden, evidence=Evidence.PRINTED
        ),
        Symptom(
            r"No slot '(?P<slot>\d+)' specified on host '(?P<host>[\w.-]{1,80})'",
            "deepspeed was told to use GPU {slot} of {host}, which is not among those that it counted there.",
            f"under a scheduler, drop --include and use torchrun; elsewhere unset {VISIBLE} and use --include with "
            "nvidia-smi's numbers.",
        ),
    ),
    causes=("busy-device", "out-of-memory"),
)


def _late(context: LaunchContext) -> Iterator[Problem]:
    for call in context.visibility_calls:
        earlier = context.calls[: context.calls.index(call)]
        doubtful = [
            each
            for each in earlier
            if (each.name == "import" and each.arguments[0].partition(".")[0] in _START_CUDA_ON_IMPORT)
            or each.name == "torch.cuda.device_count"  # It does where NVML fails, and older versions keep its answer.
        ]
        if cause := context.started_cuda_before(call) or next(iter(doubtful), None):
            later = context.calls[len(earlier) :]
            for_children = any(re.match(r"subprocess\.|os\.system|.*\.(spawn|Process)$", each.name) for each in later)
            yield Problem(
                f"{context.script_name} sets {VISIBLE} at line {call.line}, but `{cause.source}` at line "
                f"{cause.line} "
                f"{'can start' if cause in doubtful else 'has started'} CUDA, which reads it only once.",
                severity=severity_if(cause.certain and call.certain and cause not in doubtful and not for_children),
                place=context.place(call),
            )
            return


LATE_VISIBILITY = Fault(
    code="late-visibility",
    summary=f"The script sets `{VISIBLE}` after CUDA has started, so it has no effect.",
    fix="set it on the command line, or at the top of the script before the other imports.",
    check=_late,
)

"""Faults in how many processes there are, and in how they work together."""

import re
from collections.abc import Iterator

from loadmaster.diagnose.commands.flags import is_true
from loadmaster.diagnose.commands.words import whole_number
from loadmaster.diagnose.context import VISIBLE, LaunchContext
from loadmaster.diagnose.fault import WARNING, Edit, Evidence, Fault, Problem, Symptom, severity_if
from loadmaster.diagnose.logs.excerpt import Excerpt
from loadmaster.diagnose.scripts.library import as_dict
from loadmaster.diagnose.scripts.values import Rank, ScriptCall

_ACCUMULATION = "gradient_accumulation_steps"
_OF_A_LAUNCHER = (
    r"\[rank\d|local_rank|LOCAL_RANK|torchrun|distributed|deepspeed|accelerate[/\\](state|commands)|srun|spawn"
)


def _gpus(count: int) -> str:
    return "1 GPU is" if count == 1 else f"{count} GPUs are"


def _too_many(context: LaunchContext) -> Iterator[Problem]:
    launch, step, gpus = context.launch, context.command.step, context.gpus
    seen = len(gpus) if gpus is not None else (step and step.gpus_per_task) or context.allocated
    seen = seen or (len(context.listed) if gpus is None else 0)  # On any machine, it sees no more than it lists.
    if not seen or not context.started or launch.elsewhere:
        return
    if context.intended_gpus and context.started <= len(context.intended_gpus):  # The list is at fault.
        return
    if step and step.gpus_per_task:
        why = f" to each task (Slurm's {step.gpus_per_task} for each)"
    elif seen == context.allocated:
        why = " (Slurm's allocation on each node)"
    else:
        why = f" ({context.choices[-1].origin})" if context.choices else ""
    asked = launch.processes and whole_number(launch.processes.value)
    if context.started > seen:
        yield _more_ranks_than_gpus(context, seen, why)
    elif step and step.gpus_per_task:
        yield from _bound_tasks(context, seen)
    elif context.tasks and context.processes and context.processes > seen:
        each = f", and each starts {context.started}" if launch.distributed else ""
        yield Problem(
            f"{context.processes} processes, but only {_gpus(seen)} visible{why}: "
            f"srun starts {context.tasks} tasks on each node{each}.",
            "give srun --ntasks-per-node=1, since the launcher starts a process for each GPU."
            if launch.distributed
            else f"use --ntasks-per-node={seen}, or ask for {context.tasks} GPUs on each node.",
        )
    elif not launch.distributed and not launch.cpu and asked and asked > seen and launch.processes:
        yield Problem(
            f"{launch.processes.origin} asks for {asked} processes, but only {_gpus(seen)} visible{why}. "
            "accelerate starts one process without saying so.",
            f"use {launch.processes.flag}={seen}, or make more GPUs visible.",
            severity_if("num_processes" in launch.flags.given),
            Edit(flags={launch.processes.flag or "": "1"}) if seen == 1 else None,
        )


def _more_ranks_than_gpus(context: LaunchContext, seen: int, why: str) -> Problem:
    launch, count = context.launch, context.started or 0
    assert launch.processes is not None
    flag, total = launch.processes.flag, seen * (launch.nodes or 1)
    flags: dict[str, str | None] = {flag: str(total)} if flag else {}
    if total == 1 and "multi_gpu" in launch.flags.given:  # accelerate refuses it with one process.
        flags["--multi_gpu"] = None
    steps = context.options.get(_ACCUMULATION)
    number = steps and steps.flag and whole_number(steps.value)
    arguments: dict[str, str | None] = {}
    keep = f"raise --{_ACCUMULATION}"
    if steps and steps.flag and number and number * count % seen == 0:
        arguments[steps.flag] = str(number * count // seen)
        keep = f"raise {steps.flag} from {number} to {number * count // seen}"
    elif count == 2 * seen:
        keep = f"double --{_ACCUMULATION}"
    step = context.command.step
    more = f"; or give srun one task a node, with --gpus-per-task={count}" if step and step.gpus_per_task else ""
    first = "rank 0" if seen == 1 else f"ranks 0-{seen - 1}"
    extra = f"Rank {seen}" if count == seen + 1 else f"Ranks {seen}-{count - 1}"
    return Problem(
        f"{count} processes{'' if launch.nodes == 1 else ' on each node'} ({launch.processes.origin}), but only "
        f"{_gpus(seen)} visible{why}. {extra} would crash or share a GPU with {first}.",
        f"use {flag}={total}, and {keep} to keep the batch size{more}.",
        edit=Edit(flags=flags, arguments=arguments) if context.tasks == 1 else None,  # Or srun must change too.
    )


def _bound_tasks(context: LaunchContext, seen: int) -> Iterator[Problem]:
    """Report tasks that pick a GPU by rank, though each sees only its own, from ordinal 0."""
    step = context.command.step
    # Left to choose, Slurm fills one node before the next.
    tasks = context.tasks or min((step and step.all_tasks) or 1, len(context.target.gpus) // seen)
    if context.launch.distributed or tasks <= seen:
        return
    by_rank = [
        call
        for call in context.calls
        if call.last in {"set_device", "to", "cuda"} and isinstance(call.given(0, "device"), Rank)
    ]
    by_rank += [
        each.call
        for each in context.given("device_map", "device_id", "device")
        if each.call and isinstance(each.value.get("") if isinstance(each.value, dict) else each.value, Rank)
    ]
    if by_rank or not context.calls:
        yield Problem(
            f"Slurm shows each of the {tasks} tasks only {seen} GPU, numbered from 0, so a task that picks "
            "its device by local rank names one that it cannot see.",
            f"ask for --gpus-per-node={tasks * seen} in place of --gpus-per-task, or add --gpu-bind=none.",
            severity_if(by_rank),
            place=context.place(next(iter(by_rank), None)),
        )


def names_a_fixed_gpu(excerpt: Excerpt) -> bool:
    """Say whether a bad ordinal is a number in the script of a lone process, and so has nothing to do with ranks."""
    fixed = re.search(r"""cuda:\d|(set_device|cuda|to)\(\d|device(_map)?=(\d|\{["']{2}: ?\d)""", excerpt.trace)
    return bool(fixed) and not re.search(_OF_A_LAUNCHER, excerpt.around)


def _bad_ordinal(excerpt: Excerpt) -> Problem | None:
    if names_a_fixed_gpu(excerpt):
        return None
    failed = re.findall(r"\[rank(\d+)\]:[^\n]{0,200}invalid device ordinal", excerpt.around)
    ranks = sorted({int(rank) for rank in failed or re.findall(r"rank +: \d+ \(local_rank: (\d+)\)", excerpt.after)})
    who = f"Rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}" if ranks else "A process"
    if not ranks and excerpt.rank is not None:
        who = f"Rank {excerpt.rank}"
    return Problem(
        f"{who} asked for a GPU that is not visible (invalid device ordinal): there are more processes than GPUs."
    )


TOO_MANY_PROCESSES = Fault(
    code="too-many-processes",
    summary="More processes than visible GPUs, from a flag, a config file or Slurm's one GPU per task.",
    fix="start one process for each visible GPU (--num_processes, --nproc_per_node or --num_gpus), and accumulate "
    "more to keep the batch size. Under Slurm, use --gpus-per-node in place of --gpus-per-task.",
    check=_too_many,
    symptoms=(
        Symptom("invalid device ordinal", _bad_ordinal, unless="Error 101: invalid"),
        Symptom("Invalid device id", _bad_ordinal),
        Symptom(
            r"Duplicate GPU detected ?: rank (?P<one>\d+) and rank (?P<other>\d+) both on CUDA device (?P<bus>\w+)",
            "Ranks {one} and {other} are both on the GPU at bus {bus}, which NCCL refuses. There are more processes "
            "than GPUs, or the ranks never chose their own with torch.cuda.set_device.",
        ),
        Symptom(
            r"But your machine only has: \[(?P<visible>[\d, ]+)\]",
            "Lightning was asked for more GPUs than the visible {visible}.",
        ),
        Symptom(
            r"Multiple Ranks are using the same GPU",
            "Several ranks are on one GPU, which NCCL refuses: there are more processes than GPUs.",
        ),
        Symptom(
            r"device_id cuda:(?P<index>\d+) is out of range",
            "A rank asked for cuda:{index}, which is not visible: there are more processes than GPUs.",
        ),
    ),
)


def _data_parallel(context: LaunchContext) -> Iterator[Problem]:
    launch, count, calls = context.launch, len(context.gpus or ()), context.calls
    if launch.distributed or context.multi_rank or count < 2 or not context.trainers or context.sharding:
        return
    spawns = any(call.last in {"spawn", "notebook_launcher", "start_processes"} for call in calls)
    # Trainer leaves alone a model that is split, that is not on its own GPU, or that has 8-bit weights.
    on_first = all(each.value in ({"": 0}, {"": "cuda:0"}, 0, "cuda", "cuda:0") for each in context.device_maps)
    # Given a name, TRL loads the model itself, and splits it.
    by_name = all(
        call.name.startswith("trl.") and not isinstance(call.given(0, "model"), ScriptCall) for call in context.trainers
    )
    ours = any(call.name == "loadmaster.load" or (call.last == "from_pretrained" and call.open_ended) for call in calls)
    if spawns or not on_first or by_name or ours or is_true(context.value("load_in_8bit")) or context.value("_n_gpu"):
        return
    meant_fewer = context.visibility_calls or VISIBLE in context.command.unexported
    torchrun = ("torchrun", "--standalone", f"--nproc_per_node={count}")
    yield Problem(
        f"One process sees {count} GPUs, so Trainer will wrap the model in DataParallel: it copies the model each "
        f"step, gathers logits on the first GPU, and multiplies the batch by {count}.",
        f"start it with `{' '.join(torchrun)}` or `loadmaster launch`, or make one GPU visible.",
        WARNING,
        Edit(launcher=torchrun) if launch.launcher == "python" and not (context.device_maps or meant_fewer) else None,
        context.place(context.trainers[0]),
    )


_WRAPPED = "One process saw several GPUs, so the model was wrapped in DataParallel"

ACCIDENTAL_DATA_PARALLEL = Fault(
    code="accidental-data-parallel",
    summary="`python train.py` with several visible GPUs, so Trainer wraps the model in DataParallel.",
    fix="start it with torchrun or `loadmaster launch`, or make one GPU visible with CUDA_VISIBLE_DEVICES.",
    check=_data_parallel,
    symptoms=(
        Symptom(
            r"in replica (?P<replica>\d+) on device (?P<device>\d+)",
            f"{_WRAPPED}, and its copy {{replica}} on GPU {{device}} failed.",
        ),
        Symptom(
            r"module must have its parameters and buffers on device (?P<home>cuda:\d+).{0,60}?device: "
            r"(?P<found>[\w:]+)",
            f"{_WRAPPED}, which needs all of it on {{home}}, but a part is on {{found}}.",
        ),
        Symptom(r"'DataParallel' object has no attribute '(?P<name>\w+)'", f"{_WRAPPED}, which hides its {{name}}."),
        Symptom(
            "NCCL Error ",
            f"{_WRAPPED}, which failed to copy it between the GPUs.",
            within=r"parallel[/\\]data_parallel",
        ),
        Symptom("does not support `nn.DataParallel`", f"{_WRAPPED}, which this trainer refuses."),
        Symptom(
            "chunk expects at least a 1-dimensional",
            f"{_WRAPPED}, which cannot divide a scalar.",
            within="scatter|data_parallel",
        ),
        Symptom(
            "out of memory",
            f"{_WRAPPED}, which gathers every copy's output on the first GPU.",
            within=r"parallel[/\\]data_parallel",
            unless="in replica|replica ",
        ),
        Symptom(
            "Was asked to gather along dimension 0, but all input tensors were scalars",
            f"{_WRAPPED}. That is slow, and fills the first GPU.",
            evidence=Evidence.NOTICE,
        ),
        Symptom(
            r"Training with DataParallel so batch size has been adjusted to: (?P<size>[\d,]+)",
            f"{_WRAPPED}, and the batch became {{size}}.",
            evidence=Evidence.NOTICE,
        ),
    ),
    causes=("out-of-memory", "device-mismatch"),
)


def _reentrant(context: LaunchContext) -> Iterator[Problem]:
    if not context.multi_rank or context.sharding:
        return
    switch = context.value("gradient_checkpointing", "activation_checkpointing")
    enabled = any(call.last.endswith("checkpointing_enable") for call in context.calls)
    places = [
        (each.origin, each.call)
        for each in context.given("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs")
        if isinstance(options := as_dict(each.value), dict) and options.get("use_reentrant") is True
        if switch is not False or enabled
    ]
    for call in context.calls:
        first, by_torch = call.given(0, ""), call.name == "torch.utils.checkpoint.checkpoint"
        asked = (
            call.last.endswith("checkpointing_enable")
            and isinstance(first, dict)
            and first.get("use_reentrant") is True
        )
        if asked or (by_torch and call.keywords.get("use_reentrant", not call.open_ended) is True):
            places.append((context.origin(call), call))
    searches = context.value("ddp_find_unused_parameters", "find_unused_parameters")
    # Trainer looks for unused parameters in whatever is not a PreTrainedModel.
    adapted = any(call.last == "get_peft_model" or "peft_config" in call.keywords for call in context.calls)
    named = context.given("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs", "use_reentrant")
    unnamed = not named and not any(call.arguments for call in context.calls if call.last.endswith("ing_enable"))
    if not places and unnamed and searches is True and (switch is True or enabled):
        yield Problem(
            "DDP looks for unused parameters, and recomputation is on with no use_reentrant. Before version 5, "
            "transformers then takes the re-entrant kind, and DDP sees a gradient twice.",
            severity=WARNING,
        )
    if places and searches is not False and not is_true(context.value("static_graph", "ddp_static_graph")):
        origin, where = places[0]
        yield Problem(
            f"Recomputation is re-entrant (use_reentrant=True, {origin}) under DDP, which then sees a gradient twice "
            + (
                "as it looks for unused parameters."
                if searches is True
                else "if it looks for unused parameters, as Trainer's does for an adapter, or if a layer is used twice."
            ),
            severity=severity_if(searches is True or (searches is None and adapted and context.trainers)),
            place=context.place(where),
        )


def _ready_twice(excerpt: Excerpt) -> Problem:
    found = re.search(r"Parameter at index (\d+)(?: with name ([\w.]{1,200}))?", excerpt.after[:4000])
    which = f"parameter {found[2] or found[1]}" if found else "a parameter"
    return Problem(
        f"DDP saw the gradient of {which} twice in one step, since re-entrant recomputation runs a backward pass of "
        "its own."
    )


MARKED_READY_TWICE = Fault(
    code="marked-ready-twice",
    summary="Re-entrant recomputation under DDP.",
    fix="pass gradient_checkpointing_kwargs={'use_reentrant': False}, and set ddp_find_unused_parameters=False.",
    check=_reentrant,
    symptoms=(
        Symptom("Expected to mark a variable ready only once", _ready_twice),
        Symptom(
            r"The parameter (?P<name>\S{1,200}) has already been reduced",
            "ZeRO saw the gradient of parameter {name} twice in one step, since re-entrant recomputation runs a "
            "backward pass of its own.",
        ),
        Symptom(r"Parameter at index \d+ (?:with name \S+ )?has been marked as ready twice", _ready_twice),
    ),
)

_FORKED = "CUDA had started in the parent before it forked its workers, and a forked process cannot use it"

FORK_AFTER_CUDA = Fault(
    code="fork-after-cuda",
    summary="A notebook forks after CUDA has started.",
    fix="restart the kernel, and create the model, the Accelerator and every CUDA call inside the function given to "
    "notebook_launcher; importing bitsandbytes starts CUDA too. For other workers use the 'spawn' start method.",
    symptoms=(
        Symptom("Cannot re-initialize CUDA in forked subprocess", f"{_FORKED}."),
        Symptom("can't create new processes if CUDA is already initialized", f"{_FORKED}."),
        Symptom("has been initialized before the `notebook_launcher`", f"{_FORKED}."),
        Symptom("Could not start distributed process. Libraries known to init", f"{_FORKED}: an import started it."),
        Symptom(
            r"To launch a multi-\w+ training from your notebook",
            f"{_FORKED}: a cell has used CUDA or made an Accelerator.",
        ),
        Symptom(
            "CUDA error: initialization error",
            f"{_FORKED}.",
            within=r"fork|multiprocess|DataLoader worker|_worker_loop",
        ),
    ),
)

"""Faults in how many processes there are, and in how they work together."""

import re
from collections.abc import Iterator

from loadmaster.diagnose.commands.flags import is_true
from loadmaster.diagnose.commands.words import whole_number
from loadmaster.diagnose.fault import WARNING, Edit, Fault, Force, Problem, Sign, severity_if
from loadmaster.diagnose.logs.excerpt import Excerpt
from loadmaster.diagnose.scripts.library import as_dict
from loadmaster.diagnose.scripts.values import Call, Rank
from loadmaster.diagnose.situation import VISIBLE, Situation

_ACCUMULATION = "gradient_accumulation_steps"
_OF_A_LAUNCHER = (
    r"\[rank\d|local_rank|LOCAL_RANK|torchrun|distributed|deepspeed|accelerate[/\\](state|commands)|srun|spawn"
)


def _gpus(count: int) -> str:
    return "1 GPU is" if count == 1 else f"{count} GPUs are"


def _too_many(situation: Situation) -> Iterator[Problem]:
    launch, step, cards = situation.launch, situation.command.step, situation.cards
    seen = len(cards) if cards is not None else (step and step.gpus_per_task) or situation.allocated
    seen = seen or (len(situation.listed) if cards is None else 0)  # On any machine, it sees no more than it lists.
    if not seen or not situation.started or launch.elsewhere:
        return
    if situation.meant_cards and situation.started <= len(situation.meant_cards):  # The list is at fault.
        return
    if step and step.gpus_per_task:
        why = f" to each task (Slurm's {step.gpus_per_task} for each)"
    elif seen == situation.allocated:
        why = " (Slurm's allocation on each node)"
    else:
        why = f" ({situation.choices[-1].origin})" if situation.choices else ""
    asked = launch.processes and whole_number(launch.processes.value)
    if situation.started > seen:
        yield _more_ranks_than_cards(situation, seen, why)
    elif step and step.gpus_per_task:
        yield from _bound_tasks(situation, seen)
    elif situation.tasks and situation.processes and situation.processes > seen:
        each = f", and each starts {situation.started}" if launch.distributed else ""
        yield Problem(
            f"{situation.processes} processes, but only {_gpus(seen)} visible{why}: "
            f"srun starts {situation.tasks} tasks on each node{each}.",
            "give srun --ntasks-per-node=1, since the launcher starts a process for each GPU."
            if launch.distributed
            else f"use --ntasks-per-node={seen}, or ask for {situation.tasks} GPUs on each node.",
        )
    elif not launch.distributed and not launch.cpu and asked and asked > seen and launch.processes:
        yield Problem(
            f"{launch.processes.origin} asks for {asked} processes, but only {_gpus(seen)} visible{why}. "
            "accelerate starts one process without saying so.",
            f"use {launch.processes.flag}={seen}, or make more GPUs visible.",
            severity_if("num_processes" in launch.flags.given),
            Edit(flags={launch.processes.flag or "": "1"}) if seen == 1 else None,
        )


def _more_ranks_than_cards(situation: Situation, seen: int, why: str) -> Problem:
    launch, count = situation.launch, situation.started or 0
    assert launch.processes is not None
    flag, total = launch.processes.flag, seen * (launch.nodes or 1)
    flags: dict[str, str | None] = {flag: str(total)} if flag else {}
    if total == 1 and "multi_gpu" in launch.flags.given:  # accelerate refuses it with one process.
        flags["--multi_gpu"] = None
    steps = situation.options.get(_ACCUMULATION)
    number = steps and steps.flag and whole_number(steps.value)
    arguments: dict[str, str | None] = {}
    keep = f"raise --{_ACCUMULATION}"
    if steps and steps.flag and number and number * count % seen == 0:
        arguments[steps.flag] = str(number * count // seen)
        keep = f"raise {steps.flag} from {number} to {number * count // seen}"
    elif count == 2 * seen:
        keep = f"double --{_ACCUMULATION}"
    step = situation.command.step
    more = f"; or give srun one task a node, with --gpus-per-task={count}" if step and step.gpus_per_task else ""
    first = "rank 0" if seen == 1 else f"ranks 0-{seen - 1}"
    extra = f"Rank {seen}" if count == seen + 1 else f"Ranks {seen}-{count - 1}"
    return Problem(
        f"{count} processes{'' if launch.nodes == 1 else ' on each node'} ({launch.processes.origin}), but only "
        f"{_gpus(seen)} visible{why}. {extra} would crash or share a GPU with {first}.",
        f"use {flag}={total}, and {keep} to keep the batch size{more}.",
        edit=Edit(flags=flags, arguments=arguments) if situation.tasks == 1 else None,  # Or srun must change too.
    )


def _bound_tasks(situation: Situation, seen: int) -> Iterator[Problem]:
    """Each task sees only its own GPUs, from ordinal 0."""
    step = situation.command.step
    # Left to choose, Slurm fills one node before the next.
    tasks = situation.tasks or min((step and step.all_tasks) or 1, len(situation.site.cards) // seen)
    if situation.launch.distributed or tasks <= seen:
        return
    by_rank = [
        call
        for call in situation.calls
        if call.last in {"set_device", "to", "cuda"} and isinstance(call.given(0, "device"), Rank)
    ]
    by_rank += [
        each.call
        for each in situation.given("device_map", "device_id", "device")
        if each.call and isinstance(each.value.get("") if isinstance(each.value, dict) else each.value, Rank)
    ]
    if by_rank or not situation.calls:
        yield Problem(
            f"Slurm shows each of the {tasks} tasks only {seen} GPU, numbered from 0, so a task that picks "
            "its device by local rank names one that it cannot see.",
            f"ask for --gpus-per-node={tasks * seen} in place of --gpus-per-task, or add --gpu-bind=none.",
            severity_if(by_rank),
            place=situation.place(next(iter(by_rank), None)),
        )


def names_a_fixed_card(excerpt: Excerpt) -> bool:
    """Whether a bad ordinal is a number in the script of a lone process, and so has nothing to do with ranks."""
    fixed = re.search(r"""cuda:\d|(set_device|cuda|to)\(\d|device(_map)?=(\d|\{["']{2}: ?\d)""", excerpt.trace)
    return bool(fixed) and not re.search(_OF_A_LAUNCHER, excerpt.around)


def _bad_ordinal(excerpt: Excerpt) -> Problem | None:
    if names_a_fixed_card(excerpt):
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
    signs=(
        Sign("invalid device ordinal", _bad_ordinal, unless="Error 101: invalid"),
        Sign("Invalid device id", _bad_ordinal),
        Sign(
            r"Duplicate GPU detected ?: rank (?P<one>\d+) and rank (?P<other>\d+) both on CUDA device (?P<bus>\w+)",
            "Ranks {one} and {other} are both on the GPU at bus {bus}, which NCCL refuses. There are more processes "
            "than GPUs, or the ranks never chose their own with torch.cuda.set_device.",
        ),
        Sign(
            r"But your machine only has: \[(?P<visible>[\d, ]+)\]",
            "Lightning was asked for more GPUs than the visible {visible}.",
        ),
        Sign(
            r"Multiple Ranks are using the same GPU",
            "Several ranks are on one GPU, which NCCL refuses: there are more processes than GPUs.",
        ),
        Sign(
            r"device_id cuda:(?P<index>\d+) is out of range",
            "A rank asked for cuda:{index}, which is not visible: there are more processes than GPUs.",
        ),
    ),
)


def _data_parallel(situation: Situation) -> Iterator[Problem]:
    launch, count, calls = situation.launch, len(situation.cards or ()), situation.calls
    if launch.distributed or situation.several or count < 2 or not situation.trainers or situation.sharding:
        return
    spawns = any(call.last in {"spawn", "notebook_launcher", "start_processes"} for call in calls)
    # Trainer leaves alone a model that is split, that is not on its own GPU, or that has 8-bit weights.
    on_first = all(each.value in ({"": 0}, {"": "cuda:0"}, 0, "cuda", "cuda:0") for each in situation.device_maps)
    # Given a name, TRL loads the model itself, and splits it.
    by_name = all(
        call.name.startswith("trl.") and not isinstance(call.given(0, "model"), Call) for call in situation.trainers
    )
    ours = any(call.name == "loadmaster.load" or (call.last == "from_pretrained" and call.open_ended) for call in calls)
    if (
        spawns
        or not on_first
        or by_name
        or ours
        or is_true(situation.value("load_in_8bit"))
        or situation.value("_n_gpu")
    ):
        return
    meant_fewer = situation.visibility_calls or VISIBLE in situation.command.unexported
    torchrun = ("torchrun", "--standalone", f"--nproc_per_node={count}")
    yield Problem(
        f"One process sees {count} GPUs, so Trainer will wrap the model in DataParallel: it copies the model each "
        f"step, gathers logits on the first GPU, and multiplies the batch by {count}.",
        f"start it with `{' '.join(torchrun)}` or `loadmaster launch`, or make one GPU visible.",
        WARNING,
        Edit(launcher=torchrun) if launch.launcher == "python" and not (situation.device_maps or meant_fewer) else None,
        situation.place(situation.trainers[0]),
    )


_WRAPPED = "One process saw several GPUs, so the model was wrapped in DataParallel"

ACCIDENTAL_DATA_PARALLEL = Fault(
    code="accidental-data-parallel",
    summary="`python train.py` with several visible GPUs, so Trainer wraps the model in DataParallel.",
    fix="start it with torchrun or `loadmaster launch`, or make one GPU visible with CUDA_VISIBLE_DEVICES.",
    check=_data_parallel,
    signs=(
        Sign(
            r"in replica (?P<replica>\d+) on device (?P<device>\d+)",
            f"{_WRAPPED}, and its copy {{replica}} on GPU {{device}} failed.",
        ),
        Sign(
            r"module must have its parameters and buffers on device (?P<home>cuda:\d+).{0,60}?device: "
            r"(?P<found>[\w:]+)",
            f"{_WRAPPED}, which needs all of it on {{home}}, but a part is on {{found}}.",
        ),
        Sign(r"'DataParallel' object has no attribute '(?P<name>\w+)'", f"{_WRAPPED}, which hides its {{name}}."),
        Sign(
            "NCCL Error ",
            f"{_WRAPPED}, which failed to copy it between the GPUs.",
            within=r"parallel[/\\]data_parallel",
        ),
        Sign("does not support `nn.DataParallel`", f"{_WRAPPED}, which this trainer refuses."),
        Sign(
            "chunk expects at least a 1-dimensional",
            f"{_WRAPPED}, which cannot divide a scalar.",
            within="scatter|data_parallel",
        ),
        Sign(
            "out of memory",
            f"{_WRAPPED}, which gathers every copy's output on the first GPU.",
            within=r"parallel[/\\]data_parallel",
            unless="in replica|replica ",
        ),
        Sign(
            "Was asked to gather along dimension 0, but all input tensors were scalars",
            f"{_WRAPPED}. That is slow, and fills the first GPU.",
            force=Force.NOTICE,
        ),
        Sign(
            r"Training with DataParallel so batch size has been adjusted to: (?P<size>[\d,]+)",
            f"{_WRAPPED}, and the batch became {{size}}.",
            force=Force.NOTICE,
        ),
    ),
    causes=("out-of-memory", "device-mismatch"),
)


def _reentrant(situation: Situation) -> Iterator[Problem]:
    if not situation.several or situation.sharding:
        return
    switch = situation.value("gradient_checkpointing", "activation_checkpointing")
    enabled = any(call.last.endswith("checkpointing_enable") for call in situation.calls)
    places = [
        (each.origin, each.call)
        for each in situation.given("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs")
        if isinstance(options := as_dict(each.value), dict) and options.get("use_reentrant") is True
        if switch is not False or enabled
    ]
    for call in situation.calls:
        first, by_torch = call.given(0, ""), call.name == "torch.utils.checkpoint.checkpoint"
        asked = (
            call.last.endswith("checkpointing_enable")
            and isinstance(first, dict)
            and first.get("use_reentrant") is True
        )
        if asked or (by_torch and call.keywords.get("use_reentrant", not call.open_ended) is True):
            places.append((situation.origin(call), call))
    searches = situation.value("ddp_find_unused_parameters", "find_unused_parameters")
    # Trainer looks for unused parameters in whatever is not a PreTrainedModel.
    adapted = any(call.last == "get_peft_model" or "peft_config" in call.keywords for call in situation.calls)
    named = situation.given("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs", "use_reentrant")
    unnamed = not named and not any(call.arguments for call in situation.calls if call.last.endswith("ing_enable"))
    if not places and unnamed and searches is True and (switch is True or enabled):
        yield Problem(
            "DDP looks for unused parameters, and recomputation is on with no use_reentrant. Before version 5, "
            "transformers then takes the re-entrant kind, and DDP sees a gradient twice.",
            severity=WARNING,
        )
    if places and searches is not False and not is_true(situation.value("static_graph", "ddp_static_graph")):
        origin, where = places[0]
        yield Problem(
            f"Recomputation is re-entrant (use_reentrant=True, {origin}) under DDP, which then sees a gradient twice "
            + (
                "as it looks for unused parameters."
                if searches is True
                else "if it looks for unused parameters, as Trainer's does for an adapter, or if a layer is used twice."
            ),
            severity=severity_if(searches is True or (searches is None and adapted and situation.trainers)),
            place=situation.place(where),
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
    signs=(
        Sign("Expected to mark a variable ready only once", _ready_twice),
        Sign(
            r"The parameter (?P<name>\S{1,200}) has already been reduced",
            "ZeRO saw the gradient of parameter {name} twice in one step, since re-entrant recomputation runs a "
            "backward pass of its own.",
        ),
        Sign(r"Parameter at index \d+ (?:with name \S+ )?has been marked as ready twice", _ready_twice),
    ),
)

_FORKED = "CUDA had started in the parent before it forked its workers, and a forked process cannot use it"

FORK_AFTER_CUDA = Fault(
    code="fork-after-cuda",
    summary="A notebook forks after CUDA has started.",
    fix="restart the kernel, and create the model, the Accelerator and every CUDA call inside the function given to "
    "notebook_launcher; importing bitsandbytes starts CUDA too. For other workers use the 'spawn' start method.",
    signs=(
        Sign("Cannot re-initialize CUDA in forked subprocess", f"{_FORKED}."),
        Sign("can't create new processes if CUDA is already initialized", f"{_FORKED}."),
        Sign("has been initialized before the `notebook_launcher`", f"{_FORKED}."),
        Sign("Could not start distributed process. Libraries known to init", f"{_FORKED}: an import started it."),
        Sign(
            r"To launch a multi-\w+ training from your notebook",
            f"{_FORKED}: a cell has used CUDA or made an Accelerator.",
        ),
        Sign(
            "CUDA error: initialization error",
            f"{_FORKED}.",
            within=r"fork|multiprocess|DataLoader worker|_worker_loop",
        ),
    ),
)

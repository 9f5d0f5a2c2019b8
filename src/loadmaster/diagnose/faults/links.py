"""Faults in how the ranks find and reach each other."""

import re
from collections.abc import Iterator

from loadmaster.diagnose.commands.launchers import read_launch
from loadmaster.diagnose.commands.words import whole_number
from loadmaster.diagnose.context import LaunchContext
from loadmaster.diagnose.fault import WARNING, Edit, Evidence, Fault, Problem, Symptom, severity_if
from loadmaster.diagnose.faults.placement import AUTOMATIC
from loadmaster.diagnose.logs.excerpt import Excerpt
from loadmaster.diagnose.scripts.library import SETS_VARIABLE
from loadmaster.hardware.peers import FIXED_DRIVER, PEER_SETTINGS, is_rtx_40, nccl_settings

_PORTS = range(1, 2**16)
_COLLECTIVES = "barrier|ncclUniqueId|broadcast|all_"


def _port(context: LaunchContext) -> Iterator[Problem]:
    from loadmaster.diagnose.target import port_holder  # It brings psutil and NVML, which `explain` does without.

    launch, command = context.launch, context.command
    number = whole_number(launch.port.value) if launch.port else None
    if launch.port is None or number is None or number not in _PORTS:
        return
    ports = [read_launch(other, None, None, []).port for other in command.beside]
    claimed = {whole_number(port.value) for port in ports if port}
    if number in claimed:
        holder = "an earlier command that still runs in the background"
    elif not context.runs_here or not (holder := port_holder(number) or ""):
        return
    nearby = (*range(number + 1, min(number + 200, _PORTS.stop)), *range(29500, 29700))
    free = next((port for port in nearby if port not in claimed and not port_holder(port)), 0)
    flag, endpoint = launch.port.flag or "", launch.flags.get("rdzv_endpoint")
    value = f"{endpoint.rpartition(':')[0] or endpoint}:{free}" if endpoint else str(free)
    doubts = " Only new versions of the launcher then find another." if launch.port_may_move else ""
    if context.target.described and number not in claimed:
        doubts += " That is on this machine, and not on the one described."
    yield Problem(
        f"Port {number} ({launch.port.origin}) is taken by {holder}.{doubts}",
        f"use {flag}={value}; `loadmaster launch` always takes a free port.",
        severity_if(not doubts),
        Edit(flags={flag: value}),
    )


def _taken_port(excerpt: Excerpt) -> Problem | None:
    text = f"{excerpt.before[-600:]} {excerpt.message}"
    if re.search(
        r"uvicorn|gradio|jupyter|tensorboard|http[/\\.]server|socketserver|Errno 98", excerpt.line + excerpt.trace
    ) and not re.search("c10d|TCPStore|rendezvous", excerpt.trace):
        return None
    ports = re.findall(r"port:? `?(\d{2,5})|:(\d{2,5}) \((?:errno|system error)", text)
    port = f" {next(filter(None, ports[-1]))}" if ports else ""
    return Problem(f"The rendezvous port{port} is taken, by another run or by what is left of an earlier one.")


def _fatally_taken(excerpt: Excerpt) -> Problem | None:
    """Report a taken port, unless c10d only warns: it tries each address, and an agent may join the listener."""
    return None if re.match(r"\[W[\d ]", excerpt.line) else _taken_port(excerpt)


PORT_IN_USE = Fault(
    code="port-in-use",
    summary="The rendezvous port is taken.",
    fix="give another: --master_port for torchrun and deepspeed, --main_process_port for accelerate, before the "
    "script's name. `loadmaster launch` always takes a free port.",
    check=_port,
    symptoms=(
        Symptom("ddress already in use", _fatally_taken),
        Symptom("ddress already in use", _taken_port, evidence=Evidence.NOTICE),
        Symptom("EADDRINUSE", _fatally_taken),
        Symptom(
            "failed to listen on any local network address",
            _taken_port,
            unless=r"errno: (?!98|48)\d|code: -(?!98|48|4091)\d",
        ),
        Symptom(r"Tried to launch distributed communication on port", _taken_port),
        Symptom(
            r"Port `(?P<port>\d+)` is already in use",
            "Port {port} is taken, so accelerate looked for another.",
            evidence=Evidence.NOTICE,
        ),
    ),
)


def _peers(context: LaunchContext) -> Iterator[Problem]:
    target, gpus = context.target, context.used
    in_script = {
        call.arguments[0]: ""
        for call in context.calls
        if call.name == SETS_VARIABLE and isinstance(call.given(0, ""), str)
    }
    environment = {name: value for name, value in context.command.environment.items() if value != "0"} | in_script
    needed = nccl_settings(gpus, environment, target.survey.iommu)
    driver = tuple(map(int, re.findall(r"\d+", target.survey.driver or "")))
    consumer = next((gpu for gpu in gpus if is_rtx_40(gpu.name)), None)
    this = f"driver {target.survey.driver} says" if driver else "drivers before 550.40.07 say"
    split = not context.multi_rank and len(gpus) > 1 and any(each.value in AUTOMATIC for each in context.device_maps)
    if split and consumer and driver < FIXED_DRIVER:  # NCCL takes no part, so its settings change nothing.
        yield Problem(
            f"The model is split over the GPUs. {consumer} cannot copy to its peers directly, but {this} that it "
            "can, and tensors then arrive as zeros.",
            "update the driver to 550.40.07 or later.",
            severity_if(driver),
        )
    if not context.multi_rank or not set(needed) & set(PEER_SETTINGS):
        return
    fix = f"set {' '.join(f'{name}={value}' for name, value in needed.items())}"
    edit = Edit(variables=dict(needed))
    if consumer is None:
        yield Problem(
            "This machine's IOMMU remaps the GPUs' addresses, so copies between them over PCIe can hang or arrive "
            "as zeros.",
            f"{fix}, or boot with iommu=pt.",
            WARNING,
            edit,
        )
        return
    if context.launch.launcher not in {"accelerate", "trl"} and driver < FIXED_DRIVER:  # accelerate sets them itself.
        yield Problem(
            f"{consumer} cannot copy to its peers directly, but {this} that it can, and NCCL then hangs.",
            f"{fix}, or update the driver.",
            severity_if(driver),
            edit,
        )


_NO_PEERS = "These GPUs cannot copy to each other directly, and NCCL or CUDA tried to."

P2P_UNSUPPORTED = Fault(
    code="p2p-unsupported",
    summary="GPUs without working peer copies (RTX 40 series, IOMMU): hangs, or copies that arrive as zeros.",
    fix=(
        "set NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1. For good, update the driver, and boot with iommu=pt and ACS off."
    ),
    check=_peers,
    symptoms=(
        Symptom(
            r"000 series doesn't support faster communication broadband",
            "accelerate refuses RTX 40 GPUs with an old driver while peer copies are on.",
        ),
        Symptom("peer access is not supported between these two devices", _NO_PEERS),
        Symptom("peer mapping resources exhausted", _NO_PEERS),
        Symptom(r"failed to peer with device", _NO_PEERS),
        Symptom(
            "detected an older driver with an RTX 4000 series GPU",
            "The driver claims peer copies that RTX 40 GPUs cannot make, so tensors sent between them can arrive "
            "as zeros.",
            "update the driver to 550.40.07 or later.",
            Evidence.PRINTED,
        ),
        Symptom(
            r"P2P is disabled between connected GPUs (?P<one>\d+) and (?P<other>\d+)",
            "The driver reports that GPUs {one} and {other} cannot copy to each other directly.",
            evidence=Evidence.NOTICE,
            unless="NCCL INFO P2P",
        ),
        Symptom(
            r"IO_PAGE_FAULT", "The IOMMU blocked a copy between the GPUs.", evidence=Evidence.PRINTED, within="nvidia"
        ),
        Symptom(
            r'Missing "iommu=pt" from kernel command line',
            "The IOMMU remaps the GPUs' addresses, which can hang peer copies.",
            evidence=Evidence.NOTICE,
        ),
    ),
    causes=("collective-timeout",),
)


def _timed_out(excerpt: Excerpt) -> Problem:
    message = excerpt.message
    figures = (
        r"\[Rank (\d+)\]",
        r"OpType=(\w+)",
        r"SeqNum=(\d+)",
        r"(?:ran for|waiting|after|in|Timeout\(ms\)=) ?(\d{3,}) ?(?:ms|milli|\))",
    )
    rank, operation, number, waited = (found and found[1] for found in (re.search(each, message) for each in figures))
    limit = re.search(r"Timeout\(ms\)=(\d+)", message)
    rank = rank or excerpt.rank
    who = "A rank" if rank is None else f"Rank {rank}"
    what = f"{operation} number {number}" if operation and number else operation or "a collective"
    time = f" {int(limit[1] if limit else waited or 0) // 1000} s" if limit or waited else ""
    said = f"{who} waited{time} in {what} that another rank never joined. "
    if number in {"1", "2"}:
        return Problem(
            f"{said}It is among the run's first, so a rank was still loading or preparing data, or the GPUs cannot "
            "reach each other.",
            "prepare the data beforehand or raise ddp_timeout; if no rank was busy, try NCCL_P2P_DISABLE=1.",
        )
    return Problem(
        f"{said}The ranks are out of step, often because one saves or evaluates alone, or has fewer batches."
    )


COLLECTIVE_TIMEOUT = Fault(
    code="collective-timeout",
    summary="Ranks out of step, often one saving or evaluating alone.",
    fix="call save_model, evaluate and every gather on all ranks, not under `if rank == 0`, and give each rank as many "
    "batches. If one rank's work really takes that long, raise ddp_timeout.",
    symptoms=(
        *(
            Symptom(pattern, _timed_out, evidence=Evidence.FOLLOWS)
            for pattern in (
                "Watchdog caught collective operation timeout",
                r"Timed out waiting \d+ms for (?:recv|send) operation",
                "failed to pass monitoredBarrier",
                "timed out in monitoredBarrier",
                "Timed out initializing process group in store based barrier",
                "Some NCCL operations have failed or timed out",
                "Received a dump signal due to a collective timeout",
                "watchdog got stuck for",
            )
        ),
        Symptom("wait timeout after", _timed_out, evidence=Evidence.FOLLOWS, within=_COLLECTIVES),
        Symptom("Socket Timeout", _timed_out, evidence=Evidence.FOLLOWS, within=_COLLECTIVES),
        Symptom(
            "Detected mismatch between collectives on ranks",
            "The ranks called different collectives at the same point, so they are out of step.",
        ),
    ),
)

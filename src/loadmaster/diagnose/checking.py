"""Checking a command, a script or this machine for faults, and correcting the command."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from loadmaster.config.devices import Device, is_taken, size
from loadmaster.config.errors import Finding, InputError
from loadmaster.diagnose.commands.command import Command
from loadmaster.diagnose.commands.flags import all_flags, key
from loadmaster.diagnose.commands.launchers import Launch
from loadmaster.diagnose.commands.words import command_line, is_known, shown, unknown
from loadmaster.diagnose.context import LaunchContext
from loadmaster.diagnose.fault import ERROR, WARNING, Edit, severity_if
from loadmaster.diagnose.faults import FAULTS
from loadmaster.diagnose.faults.gpus import BUSY_DEVICE, busy_gpu
from loadmaster.diagnose.faults.other import BROKEN_DRIVER, DRIVER_MISMATCH, LOST_GPU, NOT_CHECKED, UNSUPPORTED_GPU
from loadmaster.diagnose.faults.visibility import UNKNOWN_DEVICE
from loadmaster.diagnose.files import MAX_FILE_BYTES, Unreadable, read_text
from loadmaster.diagnose.secrets import scrub
from loadmaster.diagnose.target import Target, find_target
from loadmaster.hardware import compatibility, torch_build
from loadmaster.hardware.peers import nccl_settings
from loadmaster.hardware.visibility import hides_all

MAX_COMMANDS = 256
_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".job")


@dataclass(frozen=True)
class Check:
    findings: list[Finding]  # Errors come first.
    corrected: list[str] = field(default_factory=list)  # Each command that a change of flags or variables mends.
    launches: int = 0
    machine: list[str] = field(default_factory=list)  # With no command: what was found here.

    @property
    def ok(self) -> bool:
        return not any(finding.severity == ERROR for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, "ok": self.ok, **asdict(self)}


def check(command: str | os.PathLike[str] | None = None, *, devices: str | None = None) -> Check:
    """Find the faults of a launch command or a shell script, without running anything. With neither, of this machine.

    `devices` describes a whole machine to check for, as in "8xA100-80GB".
    """
    from loadmaster.diagnose.commands.shell import read_shell

    target = find_target(devices)
    if command is None:
        return _check_machine(target, os.environ)
    text, file = _text_of(command)
    parsed = read_shell(text, os.environ, Path.cwd(), len(target.gpus) or None, file)
    unchecked = parsed.unchecked
    if not parsed.commands:
        unchecked.append("No launch was found: no accelerate launch, torchrun, deepspeed or python command.")
    elif len(parsed.commands) > MAX_COMMANDS:
        unchecked.append(f"Only the first {MAX_COMMANDS} of {len(parsed.commands):,} commands were checked.")
    contexts = [LaunchContext(target, each, os.environ) for each in parsed.commands[:MAX_COMMANDS]]
    checks = [_check_launch(each) for each in contexts]
    findings = [finding for each in checks for finding in each.findings]
    for each in contexts:
        if each.gpus != []:  # A batch job runs on another machine, and any command may run another torch.
            here = not (each.command.job or each.command.step)
            findings += _hardware_findings(target, each.command.environment, each.used, here=here, same_torch=False)
    findings += [NOT_CHECKED.finding(gap, severity=WARNING) for gap in unchecked]
    no_gpu = not target.gpus and not target.on_cpu
    if checks and no_gpu and not any(each.code == BROKEN_DRIVER.code for each in findings):
        findings.append(
            NOT_CHECKED.finding(
                "This machine has no GPU, so nothing was compared with one.",
                "describe the machine, as in --devices 8xA100-80GB.",
                WARNING,
            )
        )
    mended = [] if parsed.garbled else [line for each in checks for line in each.corrected]
    return Check(_in_order(findings), list(dict.fromkeys(mended)), len(checks))


def _text_of(command: str | os.PathLike[str]) -> tuple[str, str | None]:
    text = os.fspath(command)
    if len(text) > MAX_FILE_BYTES:
        raise InputError(
            f"the command is longer than the limit of {MAX_FILE_BYTES >> 20} MiB.", "give only the launch."
        )
    is_file = not text.endswith(".py") and os.path.isfile(text)  # noqa: PTH113 (Path's raises for a long name)
    if not is_file and isinstance(command, str) and not (len(text.split()) == 1 and text.endswith(_SCRIPT_SUFFIXES)):
        if not text.strip():
            raise InputError(
                "the command is empty.", "give a launch command in quotes, or nothing to check this machine."
            )
        return text, None
    try:
        return read_text(Path(text)), text
    except Unreadable as reason:
        raise InputError(
            f"the script {text} {reason}.", "give a shell script, or a launch command in quotes."
        ) from None


def check_command(command: Command, target: Target, inherited: Mapping[str, str]) -> Check:
    return _check_launch(LaunchContext(target, command, inherited))


def _check_launch(context: LaunchContext) -> Check:
    command = context.command
    problems = [(fault, problem) for fault in FAULTS.values() if fault.check for problem in fault.check(context)]
    at_command: dict[str, Any] = {"file": command.file, "line": command.line}
    findings = [
        fault.finding(each.message, each.fix, each.severity, **each.place or at_command) for fault, each in problems
    ]
    unchecked = [*context.unchecked, *_unknowns(context)]
    findings += [NOT_CHECKED.finding(gap, severity=WARNING, **at_command) for gap in unchecked]
    edits = [problem.edit for _, problem in problems if problem.edit]
    if any(fault is UNKNOWN_DEVICE and each.severity == ERROR and not each.edit for fault, each in problems):
        edits = []  # The others were worked out for the wrong GPUs.
    return Check(_in_order(findings), [_corrected(command, context.launch, edits)] if edits else [], 1)


def _corrected(command: Command, launch: Launch, edits: list[Edit]) -> str:
    variables: dict[str, str | None] = {
        name: value
        for name, value in command.environment.items()
        if name in command.prefixed or (name in command.assigned and name.startswith(("CUDA_", "NCCL_")))
    }
    # One slot for each word, so that a change moves no other flag.
    slots = [[word] for word in command.words]
    own = all_flags(command.words, launch.script_at + 1)
    added: dict[str, list[str]] = {}
    for edit in edits:
        variables |= edit.variables
        if edit.launcher:
            slots[: launch.script_at] = [[] for _ in range(launch.script_at)]
            added[""] = [*edit.launcher, "-m"] if launch.module else [*edit.launcher]
        for changes, flags in ((edit.flags, launch.flags), (edit.arguments, own)):
            for spelling, value in changes.items():
                words = [] if value is None else [f"{spelling}={value}" if value else spelling]
                old = next((flag for flag in flags.given.values() if key(flag.spelling) == key(spelling)), None)
                if old and value and old.end - old.start == 2:
                    words = [spelling, value]
                if old:
                    slots[old.start : old.end] = [words, *([] for _ in range(old.end - old.start - 1))]
                elif flags is own or launch.launcher == "trl":
                    slots.append(words)
                else:
                    added[key(spelling)] = words
    slots.insert(launch.script_at, [word for words in added.values() for word in words])
    kept = {name: _unless_secret(name, value) for name, value in variables.items() if value is not None}
    return scrub(command_line(kept, [*command.wrappers, *(word for slot in slots for word in slot)]), only_sure=True)


def _unless_secret(name: str, value: str) -> str:
    return value if scrub(f"{name}={value}", only_sure=True) == f"{name}={value}" else unknown(f"${name}")


def _unknowns(context: LaunchContext) -> Iterator[str]:
    launch = context.launch
    for setting in filter(None, (launch.processes, launch.precision, *context.choices[-1:])):
        if not is_known(setting.value):
            yield f"{shown(setting.origin)} is not known before the command runs."
    if launch.nodes is None:
        yield "The number of machines is not known before the command runs."
    if launch.elsewhere:
        yield "The GPUs of the hostfile's machines are not known."


def _in_order(findings: list[Finding]) -> list[Finding]:
    once: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        once.setdefault((finding.code, finding.message), finding)
    return sorted(once.values(), key=lambda each: (each.severity != ERROR, each.code == NOT_CHECKED.code))


def _check_machine(target: Target, environment: Mapping[str, str]) -> Check:
    """Check this machine as if a process were started on each visible GPU, with no script."""
    command = Command(
        words=["torchrun", "--standalone", "--nproc_per_node=auto"], environment=dict(environment), folder=Path.cwd()
    )
    context, skipped = LaunchContext(target, command, environment), {NOT_CHECKED.code, BUSY_DEVICE.code}
    findings = [each for each in _check_launch(context).findings if each.code not in skipped]
    gpus = [device for gpu in target.gpus for device in gpu]
    for problem in (busy_gpu(context, gpu) for gpu in gpus if is_taken(gpu)):
        findings.append(BUSY_DEVICE.finding(problem.message, problem.fix, WARNING))
    lines = [
        f"{gpu}: {size(gpu.free_bytes)} of {size(gpu.capacity_bytes)} free, compute capability {gpu.capability}"
        + (f"; used by {target.processes_on(gpu)}" if target.processes_on(gpu) else "")
        for gpu in gpus
    ] or [_without_gpus(target, environment)]
    if len(gpus) > 1:
        lines.append(f"Links: {_links(target)}.")
    if target.survey.driver and (newest := target.survey.cuda):
        lines.append(f"Driver {target.survey.driver}, for CUDA up to {newest[0]}.{newest[1]}.")
    if not target.described and (build := torch_build.installed_torch()):
        lines.append(f"{build}.")
    findings += _hardware_findings(target, environment, gpus, here=True, same_torch=True)
    return Check(_in_order(findings), machine=lines)


def _without_gpus(target: Target, environment: Mapping[str, str]) -> str:
    if target.survey.failure or target.survey.amd_gpus:
        return compatibility.not_granted(target.survey, environment) or "No GPU can be used."
    return "No NVIDIA GPU was found."


def _hardware_findings(
    target: Target, environment: Mapping[str, str], gpus: Sequence[Device], *, here: bool, same_torch: bool
) -> Iterator[Finding]:
    """Judge the driver and the installed torch. A finding is an error only if the run is sure to meet it."""
    if target.described or target.on_cpu or hides_all(environment):
        return
    survey, build = target.survey, torch_build.installed_torch()
    # `train` and `launch` leave out the GPUs that torch has no kernels for, if any others remain.
    none_left = all(compatibility.architecture_problem(survey, build, [gpu]) for gpu in gpus)
    for fault, problem, certain in (
        (BROKEN_DRIVER, compatibility.driver_problem(survey, environment), here),
        (UNSUPPORTED_GPU, compatibility.amd_problem(survey, build, environment), same_torch),
        (DRIVER_MISMATCH, compatibility.build_problem(survey, build, gpus), same_torch),
        (UNSUPPORTED_GPU, compatibility.architecture_problem(survey, build, gpus), same_torch and none_left),
    ):
        if problem:
            message = re.sub(r"^th(?=e |is )", "Th", problem.problem)
            yield fault.finding(message, problem.fix, severity_if(certain))
    if not survey.failure:
        yield from (LOST_GPU.finding(f"{lost}.", severity=WARNING) for lost in survey.lost)


def _links(target: Target) -> str:
    gpus = [gpu[0] for gpu in target.gpus if gpu]
    groups = dict.fromkeys(gpu.nvlink_group for gpu in gpus if gpu.nvlink_group is not None)
    parts = [
        f"NVLink joins {','.join(str(gpu.index) for gpu in gpus if gpu.nvlink_group == group)}" for group in groups
    ]
    if len({gpu.nvlink_group for gpu in gpus}) > 1 or not groups:
        direct = all(gpu.rates.peer_copies for gpu in gpus) and not nccl_settings(gpus, {}, target.survey.iommu)
        slowest = min(gpu.rates.pcie_gbps for gpu in gpus)
        parts.append(f"PCIe at {slowest:g} GB/s, {'with peer copies' if direct else 'through the host'}")
    return "; ".join(parts)

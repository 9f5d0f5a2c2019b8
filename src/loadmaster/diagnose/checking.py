"""From a command, a script or this machine to its findings."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from loadmaster.config.devices import Device, is_taken, size
from loadmaster.config.errors import InputError
from loadmaster.config.findings import Finding
from loadmaster.diagnose.commands.command import Command
from loadmaster.diagnose.commands.flags import all_flags, key
from loadmaster.diagnose.commands.launchers import Launch
from loadmaster.diagnose.commands.words import command_line, is_known, shown, unknown
from loadmaster.diagnose.fault import ERROR, WARNING, Edit, severity_if
from loadmaster.diagnose.faults import FAULTS
from loadmaster.diagnose.faults.cards import BUSY_DEVICE, taken_card
from loadmaster.diagnose.faults.other import BROKEN_DRIVER, DRIVER_MISMATCH, LOST_GPU, NOT_CHECKED, UNSUPPORTED_GPU
from loadmaster.diagnose.faults.visibility import UNKNOWN_DEVICE
from loadmaster.diagnose.files import MAX_FILE_BYTES, Unreadable, read_text
from loadmaster.diagnose.secrets import scrub
from loadmaster.diagnose.site import Site, find_site
from loadmaster.diagnose.situation import Situation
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

    site = find_site(devices)
    if command is None:
        return _check_machine(site, os.environ)
    text, file = _text_of(command)
    reading = read_shell(text, os.environ, Path.cwd(), len(site.cards) or None, file)
    gaps = reading.gaps
    if not reading.commands:
        gaps.append("No launch was found: no accelerate launch, torchrun, deepspeed or python command.")
    elif len(reading.commands) > MAX_COMMANDS:
        gaps.append(f"Only the first {MAX_COMMANDS} of {len(reading.commands):,} commands were checked.")
    situations = [Situation(site, each, os.environ) for each in reading.commands[:MAX_COMMANDS]]
    checks = [_check_situation(each) for each in situations]
    findings = [finding for each in checks for finding in each.findings]
    for each in situations:
        if each.cards != []:  # A batch job runs on another machine, and any command may run another torch.
            here = not (each.command.job or each.command.step)
            findings += _hardware_findings(site, each.command.environment, each.used, here=here, same_torch=False)
    findings += [NOT_CHECKED.finding(gap, severity=WARNING) for gap in gaps]
    if checks and not site.cards and not site.on_cpu and not any(each.code == BROKEN_DRIVER.code for each in findings):
        findings.append(
            NOT_CHECKED.finding(
                "This machine has no GPU, so nothing was compared with one.",
                "describe the machine, as in --devices 8xA100-80GB.",
                WARNING,
            )
        )
    mended = [] if reading.garbled else [line for each in checks for line in each.corrected]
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


def check_command(command: Command, site: Site, inherited: Mapping[str, str]) -> Check:
    return _check_situation(Situation(site, command, inherited))


def _check_situation(situation: Situation) -> Check:
    command = situation.command
    problems = [(fault, problem) for fault in FAULTS.values() if fault.check for problem in fault.check(situation)]
    at_command: dict[str, Any] = {"file": command.file, "line": command.line}
    findings = [
        fault.finding(each.message, each.fix, each.severity, **each.place or at_command) for fault, each in problems
    ]
    gaps = [*situation.gaps, *_unknowns(situation)]
    findings += [NOT_CHECKED.finding(gap, severity=WARNING, **at_command) for gap in gaps]
    edits = [problem.edit for _, problem in problems if problem.edit]
    if any(fault is UNKNOWN_DEVICE and each.severity == ERROR and not each.edit for fault, each in problems):
        edits = []  # The others were worked out for the wrong GPUs.
    return Check(_in_order(findings), [_corrected(command, situation.launch, edits)] if edits else [], 1)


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


def _unknowns(situation: Situation) -> Iterator[str]:
    launch = situation.launch
    for setting in filter(None, (launch.processes, launch.precision, *situation.choices[-1:])):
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


def _check_machine(site: Site, environment: Mapping[str, str]) -> Check:
    """As if a process were started on each visible GPU, with no script."""
    command = Command(
        words=["torchrun", "--standalone", "--nproc_per_node=auto"], environment=dict(environment), folder=Path.cwd()
    )
    situation, skipped = Situation(site, command, environment), {NOT_CHECKED.code, BUSY_DEVICE.code}
    findings = [each for each in _check_situation(situation).findings if each.code not in skipped]
    cards = [device for card in site.cards for device in card]
    for problem in (taken_card(situation, card) for card in cards if is_taken(card)):
        findings.append(BUSY_DEVICE.finding(problem.message, problem.fix, WARNING))
    lines = [
        f"{card}: {size(card.free_bytes)} of {size(card.capacity_bytes)} free, compute capability {card.capability}"
        + (f"; used by {site.tenants(card)}" if site.tenants(card) else "")
        for card in cards
    ] or [_without_gpus(site, environment)]
    if len(cards) > 1:
        lines.append(f"Links: {_links(site)}.")
    if site.survey.driver and (newest := site.survey.cuda):
        lines.append(f"Driver {site.survey.driver}, for CUDA up to {newest[0]}.{newest[1]}.")
    if not site.described and (build := torch_build.installed_torch()):
        lines.append(f"{build}.")
    findings += _hardware_findings(site, environment, cards, here=True, same_torch=True)
    return Check(_in_order(findings), machine=lines)


def _without_gpus(site: Site, environment: Mapping[str, str]) -> str:
    if site.survey.failure or site.survey.amd_gpus:
        return compatibility.not_granted(site.survey, environment) or "No GPU can be used."
    return "No NVIDIA GPU was found."


def _hardware_findings(
    site: Site, environment: Mapping[str, str], gpus: Sequence[Device], *, here: bool, same_torch: bool
) -> Iterator[Finding]:
    """Judges the driver and the installed torch. A finding is an error only if the run is sure to meet it."""
    if site.described or site.on_cpu or hides_all(environment):
        return
    survey, build = site.survey, torch_build.installed_torch()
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


def _links(site: Site) -> str:
    cards = [card[0] for card in site.cards if card]
    groups = dict.fromkeys(card.nvlink_group for card in cards if card.nvlink_group is not None)
    parts = [
        f"NVLink joins {','.join(str(card.index) for card in cards if card.nvlink_group == group)}" for group in groups
    ]
    if len({card.nvlink_group for card in cards}) > 1 or not groups:
        direct = all(card.rates.peer_copies for card in cards) and not nccl_settings(cards, {}, site.survey.iommu)
        slowest = min(card.rates.pcie_gbps for card in cards)
        parts.append(f"PCIe at {slowest:g} GB/s, {'with peer copies' if direct else 'through the host'}")
    return "; ".join(parts)

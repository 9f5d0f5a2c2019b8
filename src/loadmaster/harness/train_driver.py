"""`train`, `plan` and `selftest` in a rehearsed script: they find the virtual machine, and the workers start on it.

The driver of a run never touches a GPU, so it runs as ever, with the virtual GPUs suspended.
"""

import contextlib
import itertools
import json
import os
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

from loadmaster.config.devices import Device, Machine
from loadmaster.config.errors import InputError, RunError
from loadmaster.config.pretrained.tokenizer import rough_tokenizer
from loadmaster.hardware import discovery, torch_build
from loadmaster.hardware.overhead import CONTEXT_BYTES
from loadmaster.hardware.selection import Hardware
from loadmaster.harness.failures import HaltedError
from loadmaster.launch import claims, supervisor
from loadmaster.launch.failures import StoppedError, quoting_log
from loadmaster.planner import request as planner_request
from loadmaster.rehearsal.cuda.gpus import VirtualGpus
from loadmaster.rehearsal.cuda.machine import suspended
from loadmaster.rehearsal.overlay import Overlay
from loadmaster.rehearsal.patching import Patches
from loadmaster.rehearsal.results import LAUNCH, Request
from loadmaster.rehearsal.sandbox import Skipped
from loadmaster.training import driver, inputs, nodes, publishing, resumption
from loadmaster.training.events import as_notices
from loadmaster.training.selftest import driver as selftest_driver


class _WorkerProcess(subprocess.Popen[bytes]):
    """A process that really starts, though the sandbox replaces a script's commands. A worker confines itself."""

    __init__ = subprocess.Popen.__init__


def rehearse_train(
    patches: Patches, gpus: VirtualGpus, request: Request, folder: Path, overlay: Overlay, skipped: Skipped
) -> None:
    launches = itertools.count(1)

    def as_parent(real: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if gpus.suspended:
            return real(*args, **options)
        kept = set(overlay.created_by_user)
        try:
            with suspended(gpus), _on_the_virtual_machine(gpus, request):
                return real(*args, **options)
        finally:
            overlay.created_by_user = kept  # The run's files are not the script's own, to be kept.

    def announce(real: Any, asked: Any, *rest: Any) -> Any:
        made_up = "speeds" if request.compute else "speeds and losses"
        log = as_notices(asked.listen)
        log(f"this is a rehearsal: nothing is really saved to {asked.out}, and the {made_up} below mean nothing.")
        return real(asked, *rest)

    def start_workers(
        real: Callable[..., None],
        _module: str,
        devices: Sequence[Device],
        scratch: Path,
        logs: Path,
        poll: Callable[[], None],
        environment: Mapping[str, str],
        ranks: Sequence[int] | None = None,
        *rest: Any,
    ) -> None:
        threads = max(1, int(os.environ.get("OMP_NUM_THREADS", 1)) // len(ranks or devices))
        added = {LAUNCH: json.dumps([str(folder), next(launches)]), "OMP_NUM_THREADS": str(threads)}
        # A worker reports its failure once the overlay is gone, so it is given the place where the folder really is.
        scratch = Path(overlay.for_reading(scratch))
        try:
            with mock.patch.object(supervisor, "Popen", _WorkerProcess):
                real("loadmaster.harness.worker", devices, scratch, logs, poll, {**environment, **added}, ranks, *rest)
        except StoppedError:
            raise HaltedError from None  # The run must not offer to resume: its checkpoint goes with the rehearsal.
        except RunError as error:
            raise quoting_log(error, logs) from None

    def refuse_multi_node(real: Any, *args: Any) -> None:
        if real(*args) is not None:
            raise InputError("a rehearsal has one machine, but the run is one of several nodes.", "rehearse one node.")

    def any_tokenizer(real: Any, *args: Any) -> Any:
        try:
            return real(*args)
        except InputError:
            skipped("the model's tokenizer, which is not there, so lengths are guessed at four characters a token")
            return rough_tokenizer()

    patches.wrap_everywhere(driver, "run_training", as_parent)
    patches.wrap_everywhere(planner_request, "plan_job", as_parent)
    patches.wrap_everywhere(selftest_driver, "run_selftest", as_parent)
    for starter in (nodes, selftest_driver):
        patches.wrap(starter, "run_workers", start_workers)
    patches.wrap(driver, "_drive", announce)
    patches.wrap(driver, "find_rendezvous", refuse_multi_node)
    patches.set(claims, "_claim", lambda name: socket.socket(socket.AF_UNIX))  # Other rehearsals have these names too.
    for module in (driver, planner_request):
        patches.set(module, "room_for", lambda *_: None)  # Nothing large is written, and not where it seems to be.
    patches.set(publishing, "set_aside", lambda path, _: path.unlink())  # Moving a real file would copy it.
    if not request.compute:
        # With no weights to compare, an unfinished run in `--out` is taken to be of this model.
        for module in (driver, inputs):
            patches.set(module, "identify_weights", lambda *_: {})
        patches.set(driver, "find_untrained_tokens", lambda _: ())
        patches.set(resumption, "verify_checksums", lambda _: None)  # A rehearsal's own checkpoints are holes.
        patches.wrap(inputs, "read_tokenizer", any_tokenizer)


@contextlib.contextmanager
def _on_the_virtual_machine(gpus: VirtualGpus, request: Request) -> Iterator[None]:
    def with_its_ram(real: Any, hardware: Hardware, *args: Any) -> Machine:
        machine: Machine = real(hardware, *args)
        if hardware.host_memory or machine.described:
            return machine
        return replace(machine, host_bytes=request.host_bytes, host_assumed=request.host_assumed)

    # The script itself may hold something on a GPU.
    devices = [
        replace(gpu.spec, free_bytes=gpu.spec.free_bytes - gpu.live_bytes - (CONTEXT_BYTES if gpu.max_bytes else 0))
        for gpu in gpus.gpus
    ]
    with Patches() as patches:
        patches.set(discovery, "survey", lambda: discovery.Survey([[each] for each in devices], driver="virtual"))
        # It stands for whichever build those GPUs need.
        patches.set(
            torch_build, "installed_torch", lambda: torch_build.TorchBuild(version=version("torch"), cuda=(13, 0))
        )
        patches.wrap_everywhere(planner_request, "find_machine", with_its_ram)
        patches.enter_context(mock.patch.dict(os.environ, CUDA_DEVICE_ORDER="PCI_BUS_ID"))
        yield

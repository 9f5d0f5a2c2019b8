"""What every process of a rehearsal runs in, whether it is the script's or one of `train`'s workers."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loadmaster.config.errors import Finding
from loadmaster.diagnose.faults.other import CANNOT_SIMULATE
from loadmaster.hardware.overhead import expands_segments
from loadmaster.rehearsal import sandbox
from loadmaster.rehearsal.collectives import use_gloo
from loadmaster.rehearsal.cuda.gpus import VirtualGpus
from loadmaster.rehearsal.cuda.machine import virtual_machine
from loadmaster.rehearsal.overlay import Overlay
from loadmaster.rehearsal.patching import Patches
from loadmaster.rehearsal.results import RankResult, Request, Use
from loadmaster.rehearsal.weights import use_shape_only_weights


@contextlib.contextmanager
def rehearsing(request: Request, rendezvous: Path, overlay: Overlay) -> Iterator[tuple[VirtualGpus, Patches]]:
    """Switch on the virtual GPUs, and divert what is written. `rendezvous` is the file where the ranks meet."""
    with virtual_machine(request.devices, shape_only=not request.compute) as gpus, Patches() as patches:
        use_gloo(patches, gpus, rendezvous)
        if not request.compute:
            use_shape_only_weights(patches, gpus)
        sandbox.redirect_native_files(patches, overlay)
        overlay.apply(patches)
        yield gpus, patches


def result_of(gpus: VirtualGpus, findings: list[Finding], **fields: Any) -> RankResult:
    """Sum up what this process held. `fields` are the result's others."""
    fix = "rehearse a small model with --compute." if gpus.shape_only else "it has no CPU kernel, so run it on a GPU."
    unsupported = [
        CANNOT_SIMULATE.finding(f"Cannot be simulated: {what}.", fix, **where)
        for what, where in dict(gpus.unsupported).items()
    ]
    return RankResult(
        uses=[
            Use(gpu.max_bytes, gpu.largest_bytes, gpu.phase, gpu.first_use, gpu.projected_bytes, gpu.generated_bytes)
            for gpu in gpus.gpus
        ],
        visible=[gpu.spec.index for gpu in gpus.visible],
        host_bytes=gpus.host.peak_bytes,
        pinned_bytes=gpus.host.pinned.held_bytes,
        communicators=len(gpus.communicators),
        expandable=expands_segments(os.environ),
        findings=findings + unsupported,
        **fields,
    )

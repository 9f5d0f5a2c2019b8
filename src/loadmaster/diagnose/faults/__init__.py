"""The catalogue. Each fault is one `Fault` in a module of this package, with its rule, its messages and its fix."""

from loadmaster.diagnose.fault import Fault
from loadmaster.diagnose.faults import checkpoints, gpus, links, memory, mismatch, other, placement, ranks, visibility

FAULTS: dict[str, Fault] = {
    fault.code: fault
    for module in (ranks, visibility, gpus, links, placement, mismatch, memory, checkpoints, other)
    for fault in vars(module).values()
    if isinstance(fault, Fault)
}

"""The catalogue. Each fault is one `Fault` in a module of this package, with its rule, its messages and its fix."""

from loadmaster.diagnose.fault import Fault
from loadmaster.diagnose.faults import cards
from loadmaster.diagnose.faults import checkpoints
from loadmaster.diagnose.faults import links
from loadmaster.diagnose.faults import memory
from loadmaster.diagnose.faults import mismatch
from loadmaster.diagnose.faults import other
from loadmaster.diagnose.faults import placement
from loadmaster.diagnose.faults import ranks
from loadmaster.diagnose.faults import visibility

FAULTS: dict[str, Fault] = {
    fault.code: fault
    for module in (ranks, visibility, cards, links, placement, mismatch, memory, checkpoints, other)
    for fault in vars(module).values()
    if isinstance(fault, Fault)
}

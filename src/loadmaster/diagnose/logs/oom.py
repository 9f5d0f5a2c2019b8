"""The figures of CUDA's out-of-memory message, in its old and new wordings."""

import re
from dataclasses import dataclass

from loadmaster.diagnose.logs.excerpt import Excerpt

OUT_OF_MEMORY_CUE = "CUDA out of memory"
_SIZE = r"(\d{1,12}(?:\.\d+)? (?:[KMGT]iB|bytes))"
_FIGURES = {
    "requested": rf"Tried to allocate {_SIZE}",
    "capacity": rf"total capac\w+ of {_SIZE}|{_SIZE} total capacity",  # One release spelled it "capacty".
    "free": rf"{_SIZE} (?:is )?free",
    "allocated": rf"{_SIZE} (?:already allocated|is allocated by PyTorch)",
    "reserved": rf"{_SIZE} reserved in total",
    "idle": rf"{_SIZE} (?:is reserved by PyTorch but unallocated|cached)",
    "own": rf"this process has {_SIZE}",
}
_CONTEXT_BYTES = 2**30  # What a process may hold outside torch's allocator.
_LOADING = re.compile(
    r"load_adapter|load_peft_weights|safe_load_file|load_file|torch\.load|serialization\.py|_load_optimizer"
    r"|_load_from_checkpoint|_load_best_model|from_pretrained|load_state\b|\b_apply\b"
)
_BESIDE_A_MODEL = re.compile(r"load_adapter|load_peft_weights|_load_optimizer|_load_from_checkpoint|_load_best_model")


def _bytes(text: str) -> float:
    number, unit = text.split()
    return float(number) * 1024 ** "bKMGT".index(unit[0])


@dataclass(frozen=True)
class OomMessage:
    texts: dict[str, str]  # As the log wrote them.
    gpu: int | None
    listed: list[tuple[int, str, float]]  # Each process's id and memory.
    rank: int | None
    local_rank: int | None  # Of the first to fail, by the launcher's summary.
    loading: bool
    has_model: bool  # What it loads goes into a model that it holds already.

    def bytes(self, name: str) -> float | None:
        return _bytes(self.texts[name]) if name in self.texts else None

    @property
    def capacity(self) -> float | None:
        return self.bytes("capacity")

    @property
    def idle_bytes(self) -> float:
        """The bytes that torch has reserved and does not use."""
        return self.bytes("idle") or max(0, (self.bytes("reserved") or 0) - (self.bytes("allocated") or 0))

    @property
    def _held_bytes(self) -> float:
        return (self.bytes("allocated") or 0) + self.idle_bytes

    @property
    def others(self) -> list[tuple[int, str, float]]:
        """The other processes. In a container torch does not know its own pid, and lists itself among them."""
        if "own" in self.texts:
            return self.listed
        large_enough = [each for each in self.listed if each[2] >= 0.98 * self._held_bytes]
        own = min(large_enough, key=lambda each: each[2], default=None)
        own = own if own and own[2] < self._held_bytes + 8 * _CONTEXT_BYTES else None
        return [each for each in self.listed if each is not own]

    @property
    def foreign_bytes(self) -> float | None:
        free = self.bytes("free")
        if self.capacity is None or free is None or not {"own", "allocated"} & set(self.texts):
            return None
        unlisted = self.capacity - free - (self.bytes("own") or self._held_bytes + _CONTEXT_BYTES)
        return sum(each[2] for each in self.others) if self.listed else max(0, unlisted)

    @property
    def is_crowded(self) -> bool:
        """Whether the ranks of one run have gathered on GPU 0."""
        # Every fourth rank may be the first of its node.
        stray = bool(self.local_rank or (self.local_rank is None and self.rank and self.rank % 4))
        if self.gpu is None:  # With no room even to start CUDA on it, the GPU is not the one that holds its model.
            return stray and self.has_model and not self.texts
        if self.gpu != 0:
            return False
        pids = [pid for pid, _, _ in self.others]
        # Ranks are started together, so their ids are close.
        siblings = len(pids) > 1 and max(pids) - min(pids) < 100
        shared = bool(pids) or (self.foreign_bytes or 0) > _CONTEXT_BYTES
        model_is_elsewhere = self.has_model and "allocated" in self.texts and self._held_bytes < _CONTEXT_BYTES
        return (
            siblings
            or (model_is_elsewhere and shared)
            or (stray and (self.loading or shared))
            or (self.rank is not None and self.loading and len(pids) > 1)
        )


def read_oom(excerpt: Excerpt) -> OomMessage:
    message = excerpt.message
    figures = {name: re.search(pattern, message) for name, pattern in _FIGURES.items()}
    gpu = re.search(r"GPU (\d{1,3})\b", message)
    rank = r"\d+" if excerpt.rank is None else excerpt.rank
    summary = excerpt.after.rpartition("Root Cause")[2] if excerpt.rank is None else excerpt.after
    local = re.search(rf"rank +: {rank} \(local_rank: (\d{{1,4}})\)", summary)
    return OomMessage(
        texts={name: next(filter(None, found.groups())) for name, found in figures.items() if found},
        gpu=int(gpu[1]) if gpu else None,
        listed=[
            (int(pid), text, _bytes(text)) for pid, text in re.findall(rf"Process (\d{{1,10}}) has {_SIZE}", message)
        ],
        rank=excerpt.rank,
        local_rank=int(local[1]) if local else None,
        loading=bool(_LOADING.search(excerpt.trace)),
        has_model=bool(_BESIDE_A_MODEL.search(excerpt.trace)),
    )

"""Trainable weights and optimizer state on `torch.distributed.checkpoint`, by name, so any layout can read them."""

import contextlib
import io
import os
import pickle
import shutil
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from loadmaster.config.devices import size
from loadmaster.config.errors import first_line
from loadmaster.config.files import Checksum, room_for
from loadmaster.launch.claims import machine_lock
from loadmaster.launch.heartbeat import tick
from loadmaster.parallel.collectives import any_rank, gather
from loadmaster.parallel.engine import Engine
from loadmaster.training.compat import INDEX_CLASSES, stored_at
from loadmaster.training.resumption import (
    STEP_PREFIX,
    Progress,
    checkpoint_bytes,
    checkpoints_in,
    damaged,
    discard,
    write_checksums,
)
from loadmaster.training.saving import flush_folder

_WEIGHT, _STATE = "weight/", "optimizer/"
_LARGE_BYTES = 2**27
_LOCK_SECONDS = 240
_ENTRY_BYTES = 2**11  # What a tensor takes beside its values.
_FLUSHED_BYTES = 2**30  # At a time. One flush of everything could take so long as to look like a hang.


class Checkpoints:
    """The checkpoints of a run. Every rank calls each method together."""

    def __init__(self, folder: Path, engine: Engine, optimizer: torch.optim.Optimizer) -> None:
        self._folder, self._engine, self._optimizer = folder, engine, optimizer
        self._first = engine.context.rank == 0

    def weights_are_finite(self) -> bool:
        extremes = [extreme for each in self._engine.parameters.values() for extreme in torch.aminmax(each.detach())]
        return not any_rank([not all(each.isfinite() for each in extremes)])[0]

    def weight_bytes(self) -> int:
        """Count the trainable weights of all ranks, which are what a saved model holds."""
        return _whole_bytes(self._weights())

    def lack_of_room(self, needed_bytes: int, spare_bytes: int) -> str | None:
        """Return the reason if writing `needed_bytes` would not leave `spare_bytes` for the result."""
        free_bytes = gather(room_for(self._folder))[0]
        if free_bytes is None or free_bytes >= needed_bytes + spare_bytes:
            return None
        kept = f", of which {size(spare_bytes)} are kept for the result" if spare_bytes else ""
        return f"it needs {size(needed_bytes)}, and the disk has {size(free_bytes)} free{kept}"

    def save(self, progress: Progress, spare_bytes: int = 0) -> str | None:
        """Save a checkpoint beside the latest one, or return why it could not be. `spare_bytes` are for the result."""
        import torch.distributed.checkpoint as dcp

        class Writer(dcp.FileSystemWriter):
            def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
                with _SummedFile((partial / own_file).open("wb", buffering=0)) as file:
                    written = _write_one_by_one(file, own_file, plan.items, planner)
                    checksums[own_file] = file.tell(), file.crc
                return written

        tensors, own_file = self._weights(), f"__{self._engine.context.rank}_0.distcp"
        for name, weight in self._engine.parameters.items():
            for key, value in self._optimizer.state.get(weight, {}).items():
                tensors[f"{_STATE}{name}/{key}"] = self._engine.weights.placed(name, torch.as_tensor(value))
        self._keep_only_latest()  # A step has followed it, so its weights gave a finite loss.
        if not self._engine.context.job.keep_best:  # Then `make_room` gives the result the room of the earlier one.
            spare_bytes = max(0, spare_bytes - gather(checkpoint_bytes(self._folder) if self._first else 0)[0])
        if lack := self.lack_of_room(_whole_bytes(tensors) + _ENTRY_BYTES * len(tensors), spare_bytes):
            return lack
        checkpoint = self._folder / f"{STEP_PREFIX}{progress.step}"
        partial = checkpoint.with_name(f".{checkpoint.name}.partial")
        checksums: dict[str, Checksum] = {}
        problem = None
        try:
            with _quiet():
                dcp.save(tensors, storage_writer=Writer(partial), no_dist=not dist.is_initialized())
            known = {name: checksum for each in gather(checksums) for name, checksum in each.items()}
            if self._first:
                progress.write(partial)
                write_checksums(partial, known)
                flush_folder(partial)
                partial.replace(checkpoint)
        except (dcp.CheckpointException, OSError) as error:
            failure = _cause(error)
            if self._first:
                shutil.rmtree(partial, ignore_errors=True)
            if isinstance(failure, torch.OutOfMemoryError):
                raise failure from None
            problem = f"it could not be written to {self._folder} ({first_line(failure)})"
        return gather(problem)[0]

    def load(self, checkpoint: Path) -> None:
        import torch.distributed.checkpoint as dcp

        class Reader(dcp.FileSystemReader):
            def read_metadata(self, *arguments: Any, **options: Any) -> Any:
                return index

            def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Any:
                """Read the pieces, each whole. Ranks take turns at large ones of which they need only a part."""
                oversized = [item for item in plan.items if _is_oversized(item, index)]
                with machine_lock(f"reading/{os.getppid()}", _LOCK_SECONDS) if oversized else contextlib.nullcontext():
                    super().read_data(replace(plan, items=oversized), planner).wait()
                skipped = set(map(id, oversized))
                rest = [item for item in plan.items if id(item) not in skipped]
                return super().read_data(replace(plan, items=rest), planner)

        try:
            with (checkpoint / ".metadata").open("rb") as file:
                index = _IndexUnpickler(file).load()
            entries = {key: (each.size, each.properties.dtype) for key, each in index.state_dict_metadata.items()}
        except (OSError, EOFError, AttributeError, pickle.UnpicklingError) as error:
            raise damaged(checkpoint, error) from None
        tensors = self._weights()
        states: list[tuple[Tensor, str, Tensor]] = []
        for entry, (shape, dtype) in entries.items():
            name, _, key = entry.removeprefix(_STATE).rpartition("/")
            if entry.startswith(_STATE) and (weight := self._engine.parameters.get(name)) is not None:
                of_its_shape = shape == tensors[_WEIGHT + name].shape
                value = self._state_buffer(weight, weight.shape if of_its_shape else shape, dtype)
                states.append((weight, key, value))
                tensors[entry] = self._engine.weights.placed(name, value)
        try:
            with _quiet():
                dcp.load(tensors, storage_reader=Reader(checkpoint), no_dist=not dist.is_initialized())
        except dcp.CheckpointException as error:
            cause = _cause(error)
            raise cause if isinstance(cause, torch.OutOfMemoryError) else damaged(checkpoint, cause) from None
        fused = self._optimizer.defaults.get("fused")
        for owner, key, value in states:
            counts = not value.ndim and not value.is_floating_point()  # It was a Python number.
            self._optimizer.state[owner][key] = (
                value.item() if counts else value.cpu() if key == "step" and not fused else value
            )

    def make_room(self, result_bytes: int) -> None:
        """Delete all but the latest checkpoint, and that too if only then the result fits."""
        self._keep_only_latest()
        free_bytes = room_for(self._folder) if self._first else None
        if free_bytes is not None and free_bytes < result_bytes <= free_bytes + checkpoint_bytes(self._folder):
            discard(checkpoints_in(self._folder)[0])
        gather(None)

    def retract(self) -> None:
        """Delete the latest checkpoint, whose weights gave no finite loss, if there is one before it."""
        if self._first and len(found := checkpoints_in(self._folder)) > 1:
            discard(found[-1])
        gather(None)

    def _keep_only_latest(self) -> None:
        if self._first:
            for earlier in checkpoints_in(self._folder)[:-1]:
                discard(earlier)

    def _weights(self) -> dict[str, Tensor]:
        engine = self._engine
        weights = {name: engine.weights.placed(name, weight.detach()) for name, weight in engine.parameters.items()}
        # Training also changes batch norm's running figures.
        weights |= {name: buffer for name, buffer in engine.model.named_buffers() if ".running_" in name}
        return {_WEIGHT + name: tensor for name, tensor in weights.items()}

    def _state_buffer(self, weight: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if shape == weight.shape and shape and self._engine.context.job.optimizer == "paged-adamw":
            return self._optimizer.get_state_buffer(weight, dtype)  # type: ignore[attr-defined]
        return torch.empty(shape, dtype=dtype, device=weight.device)


def _whole_bytes(tensors: dict[str, Tensor]) -> int:
    """Count each tensor of any rank once, at its unsharded size."""
    sizes = {name: tensor.numel() * tensor.dtype.itemsize for name, tensor in tensors.items()}
    return sum({name: count for each in gather(sizes) for name, count in each.items()}.values())


class _SummedFile(io.BufferedWriter):
    crc = 0

    def write(self, block: Any) -> int:
        self.crc = zlib.crc32(block, self.crc)
        return super().write(block)


def _write_one_by_one(file: _SummedFile, name: str, items: list[Any], planner: Any) -> torch.futures.Future[list[Any]]:
    """Write a rank's file as torch does, with one tensor in host RAM at a time.

    torch's own writer keeps a pinned copy of every tensor until the file is closed.
    """
    from torch.distributed.checkpoint.storage import WriteResult

    results, flushed = [], 0
    for item in items:
        part, start = planner.resolve_data(item).detach(), file.tell()
        # Saving a view would write all that it is a view of.
        torch.save(part.to("cpu", copy=part.nbytes != part.untyped_storage().nbytes()), file)
        length = file.tell() - start
        results.append(WriteResult(item.index, length, stored_at(name, start, length)))
        if item is items[-1] or file.tell() - flushed >= _FLUSHED_BYTES:
            file.flush()
            os.fsync(file.fileno())
            flushed = file.tell()
            tick()
    written: torch.futures.Future[list[Any]] = torch.futures.Future()
    written.set_result(results)
    return written


def _is_oversized(item: Any, index: Any) -> bool:
    entry = index.state_dict_metadata[item.storage_index.fqn]
    stored = next(chunk.sizes for chunk in entry.chunks if chunk.offsets == item.storage_index.offset)
    return stored != item.lengths and stored.numel() * entry.properties.dtype.itemsize > _LARGE_BYTES


class _IndexUnpickler(pickle.Unpickler):
    """torch keeps a checkpoint's index as a pickle, which could run any code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if name not in INDEX_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"its index asks to run {module}.{name}")
        return super().find_class(module, name)


def _cause(error: Any) -> BaseException:
    """Unwrap a rank's error from torch's. A write that fails also makes `torch.save` fail to close its archive."""
    cause = error if isinstance(error, OSError) else next(iter(error.failures.values()))[0]
    return cause.__context__ if isinstance(cause.__context__, OSError) else cause


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield

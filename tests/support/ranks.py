"""Real gloo ranks, forked from a server that has imported everything once."""

import multiprocessing
import pickle
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "tests.support.tuned",
        "loadmaster.parallel.fsdp",
        "loadmaster.parallel.pipeline.schedule",
        "loadmaster.training.rank",
    ]
)


def _serve(work, rank, ranks, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", ranks), rank=rank, world_size=ranks)
    results = {}
    for name, item in pickle.loads(Path(folder, "items").read_bytes()).items():
        try:
            results[name] = work(item, rank, ranks)
        except BaseException:
            Path(folder, f"{rank}.error").write_text(f"{name} on rank {rank}:\n{traceback.format_exc()}")
            raise
    torch.save(results, Path(folder, f"{rank}.pt"))
    dist.barrier()


def on_ranks(ranks, work, items):
    """For each name in `items`, what `work(item, rank, ranks)` gave on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "items").write_bytes(pickle.dumps(items))
        processes = [_CONTEXT.Process(target=_serve, args=(work, rank, ranks, folder)) for rank in range(ranks)]
        for process in processes:
            process.start()
        try:
            waiting = {process.sentinel: process for process in processes}
            while waiting and not any(process.exitcode for process in processes):
                ended = multiprocessing.connection.wait(waiting, timeout=900)
                assert ended, "the ranks hang"
                for sentinel in ended:
                    waiting.pop(sentinel).join()
        finally:
            for process in processes:
                process.kill()
        errors = sorted(Path(folder).glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
        assert not errors, errors[0].read_text()
        assert not any(process.exitcode for process in processes), "a rank crashed"
        results = [torch.load(Path(folder, f"{rank}.pt"), weights_only=False) for rank in range(ranks)]
    return {name: [each[name] for each in results] for name in items}

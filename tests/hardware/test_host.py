"""cgroup limits, laid out as Slurm and Docker lay them out."""

from types import SimpleNamespace

import psutil
import pytest

from loadmaster.hardware import host
from loadmaster.hardware.selection import Hardware, select_machine
from tests.hardware.conftest import GIB, write


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=512 * GIB, available=400 * GIB))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(128))

    def lay_out(membership, mounts, files):
        lines = [
            f"36 27 0:32 {root} {tmp_path / name} rw shared:9 - "
            + ("cgroup2 cgroup2 rw" if name == "v2" else f"cgroup cgroup rw,{name}")
            for name, root in mounts.items()
        ]
        write(tmp_path, {"proc/cgroup": membership, "proc/mountinfo": "\n".join(lines), **files})

    return lay_out


def limits():
    return host.total_bytes() / GIB, host.available_bytes() / GIB, host.cores()


def test_no_cgroups_and_no_limits(cgroups):
    assert limits() == (512, 400, 64)
    files = {"memory/memory.limit_in_bytes": 9223372036854771712, "memory/memory.usage_in_bytes": GIB}
    files |= {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000, "v2/cpu.max": "max 100000"}
    cgroups("4:memory:/\n1:cpu:/\n0::/", {"memory": "/", "cpu": "/", "v2": "/"}, files)
    assert limits() == (512, 400, 64)


def test_a_slurm_job_is_bound_by_an_ancestor_and_its_page_cache_is_free(cgroups):
    files = {
        "v2/job/memory.max": 64 * GIB,
        "v2/job/memory.current": 60 * GIB,
        "v2/job/memory.stat": f"file {52 * GIB}\nshmem {2 * GIB}\nactive_file {10 * GIB}\ninactive_file {40 * GIB}",
        "v2/job/cpu.max": "450000 100000",
        "v2/job/step/task/memory.max": "max",
        "v2/job/step/task/memory.current": GIB,
        "v2/job/step/task/cpu.max": "800000 100000",
    }
    cgroups("0::/job/step/task", {"v2": "/"}, files)
    assert limits() == (64, 54, 4)
    machine = select_machine(Hardware(devices="2xcpu"), list, print)
    assert (machine.host_bytes, machine.devices[0].capacity_bytes) == (54 * GIB, 32 * GIB)


def test_docker_mounts_its_own_v1_cgroup_as_the_root(cgroups):
    files = {
        "memory/memory.limit_in_bytes": 32 * GIB,
        "memory/memory.usage_in_bytes": 7 * GIB,
        "memory/memory.stat": f"hierarchical_memory_limit {16 * GIB}\ninactive_file 0\ntotal_inactive_file {5 * GIB}",
        "cpu,cpuacct/cpu.cfs_quota_us": 50000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    membership = "5:cpuset:/\n4:memory:/docker/ab\n1:cpu,cpuacct:/docker/ab"
    cgroups(membership, {"memory": "/docker/ab", "cpu,cpuacct": "/docker/ab"}, files)
    assert limits() == (16, 14, 1)


def test_a_cgroup_over_its_throttling_limit_has_nothing_left(cgroups):
    cgroups("0::/", {"v2": "/"}, {"v2/memory.max": "max", "v2/memory.high": 8 * GIB, "v2/memory.current": 9 * GIB})
    assert limits() == (8, 0, 64)

import pytest

from loadmaster.hardware.slurm import first_host, slurm_job


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("gpu[07-09,12],cpu1", "gpu07"), ("a,b[1-2]", "a"), ("r[1,3]n[08-11]-ib", "r1n08-ib"), ("n1", "n1")],
)
def test_the_first_host(nodes, host):
    assert first_host(nodes) == host


def test_a_step_comes_before_its_job():
    job = {"SLURM_JOB_ID": "81", "SLURM_JOB_NUM_NODES": "4", "SLURM_JOB_NODELIST": "n[1-4]"}
    step = {"SLURM_STEP_ID": "1", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "n[3-4]", "SLURM_NODEID": "1"}
    whole, part = slurm_job(job), slurm_job(job | step)
    assert (whole.nodes, whole.first_host, whole.in_step) == (4, "n1", False)
    assert (part.nodes, part.node_rank, part.first_host, part.in_step) == (2, 1, "n3", True)
    assert len({whole.port, part.port, slurm_job(job | {"SLURM_JOB_ID": "82"}).port}) == 3
    assert slurm_job({}) is None

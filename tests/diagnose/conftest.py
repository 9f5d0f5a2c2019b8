import os

import pytest


@pytest.fixture(autouse=True)
def _bare_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    for name in list(os.environ):
        if name.startswith(("CUDA_", "NCCL_", "SLURM_", "PET_")):
            monkeypatch.delenv(name)

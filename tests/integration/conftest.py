import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def _apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # Trainer and accelerate leave settings there.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        yield

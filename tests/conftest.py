import functools
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Test processes and their workers share few cores.
os.environ.setdefault("USE_HUB_KERNELS", "NO")

import huggingface_hub.constants
import pytest
import torch
from hypothesis import settings

from tests.support import configs, tiny
from tests.support.hub import serving

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("gpu")) and torch.cuda.device_count() < (
        count := marker.kwargs.get("count", 1)
    ):
        pytest.skip(f"needs {count} GPU{'s' * (count > 1)}")


@pytest.fixture(scope="session", autouse=True)
def _own_profile_cache(tmp_path_factory):
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)  # Downloads stay where they are.
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """The folder of a tiny model, by its name in `tiny.ARCHITECTURES` and changes to its config."""

    @functools.cache
    def build(name, **changes):
        return tiny.save_model(name, tmp_path_factory.mktemp(name), **changes)

    return build


@pytest.fixture(scope="session")
def config_folder(tmp_path_factory):
    """A folder with nothing but the config of a model in `configs.CONFIGS`."""

    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        configs.CONFIGS[name]().save_pretrained(folder)
        return folder

    return build


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "hub-cache") as served:
        yield served


@pytest.fixture
def in_workers(tmp_path, monkeypatch):
    """Run some code in each worker, before it starts."""

    def install(code):
        (tmp_path / "site").mkdir()
        (tmp_path / "site/sitecustomize.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path / "site")

    return install

"""What the installed torch was built for, read without importing it, and which published wheel would do better."""

import contextlib
import functools
import mmap
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

CudaVersion = tuple[int, int]

MIN_DRIVER = {12: 525, 13: 580}  # By CUDA's major version, within which a build runs on any driver.
_JETSON_CAPABILITIES = {53, 62, 72, 87, 101}  # Before CUDA 13.2, these run only code that was built for them.
# Best first: CUDA's version, the newest release that is known to have that wheel, and its architectures, as
# PYTORCH_RELEASES_CODE_CC in torch.cuda lists them.
_WHEELS = (
    ((13, 2), "2.16.0", {"x86_64": (75, 80, 86, 90, 100, 120), "aarch64": (80, 90, 100, 110, 120)}),
    ((12, 6), "2.14.1", {"x86_64": (50, 60, 70, 75, 80, 86, 90), "aarch64": (80, 90)}),
)


@dataclass(frozen=True, kw_only=True)
class TorchBuild:
    version: str
    cuda: CudaVersion | None = None
    rocm: bool = False
    architectures: tuple[str, ...] = ()  # As torch.cuda.get_arch_list(). Empty if they could not be read.

    def __str__(self) -> str:
        if self.cuda is None:
            return f"torch {self.version}, built for {'ROCm' if self.rocm else 'the CPU only'}"
        architectures = f" ({' '.join(self.architectures)})" if self.architectures else ""
        return f"torch {self.version}, built for CUDA {self.cuda[0]}.{self.cuda[1]}{architectures}"

    def runs_on_driver(self, driver_cuda: CudaVersion | None) -> bool:
        """Say whether a driver is new enough. One that does not state its CUDA version is taken to be."""
        return self.cuda is not None and (driver_cuda is None or driver_cuda[0] >= self.cuda[0])

    def has_kernels_for(self, capability: float | None, driver_cuda: CudaVersion | None = None) -> bool:
        """Say whether a GPU can run this build's code. What is not known does not count against it."""
        if self.cuda is None or capability is None or not self.architectures:
            return True
        device = round(capability * 10)
        for kind, number, suffix in re.findall(r"(sm|compute)_(\d+)([af]?)", " ".join(self.architectures)):
            code, is_ptx = int(number), kind == "compute"
            if is_ptx and driver_cuda is not None and driver_cuda < self.cuda:
                continue  # A driver compiles no PTX that is newer than itself.
            exact_only = suffix == "a" or (not is_ptx and device in _JETSON_CAPABILITIES and self.cuda < (13, 2))
            any_major = is_ptx and not suffix
            if code == device or (code < device and not exact_only and (any_major or code // 10 == device // 10)):
                return True
        return False


@functools.cache
def installed_torch() -> TorchBuild | None:
    """Describe the torch that `import torch` would load. Call it through its module, so that it can be replaced."""
    spec = find_spec("torch")
    return read_build(Path(spec.origin).parent) if spec and spec.origin else None


def read_build(package: Path) -> TorchBuild | None:
    """Describe the torch in a folder, or returns None if it holds none."""
    path = package / "version.py"
    fields = dict(re.findall(r"(?m)^(\w+)\b.* = ['\"](.+)['\"]$", path.read_text() if path.is_file() else ""))
    if "__version__" not in fields:
        return None
    cuda = re.match(r"(\d+)\.(\d+)", fields.get("cuda", ""))
    return TorchBuild(
        version=fields["__version__"],
        cuda=(int(cuda[1]), int(cuda[2])) if cuda else None,
        rocm="hip" in fields,
        architectures=_architectures(package / "lib" / "libtorch_python.so") if cuda else (),
    )


def _architectures(library: Path) -> tuple[str, ...]:
    """Find the string constant that torch.cuda.get_arch_list() splits. Importing torch to ask takes seconds."""
    with (
        contextlib.suppress(OSError, ValueError),
        library.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        lists: list[bytes] = re.findall(rb"(sm_\d+[af]?(?: (?:sm|compute)_\d+[af]?)*)\x00", content)
        return tuple(max(lists, key=len, default=b"").decode().split())
    return ()


def published_wheels(installed: TorchBuild, capabilities: Sequence[float | None]) -> list[TorchBuild]:
    """List the wheels with kernels for all of these GPUs, best first, of the installed release where it has them."""

    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")]

    def release_with(newest: str) -> str:
        release = installed.version.partition("+")[0]
        has_it = re.fullmatch(r"\d+\.\d+\.\d+", release) and numbers(release)[:2] <= numbers(newest)[:2]
        return release if has_it else newest

    host = "aarch64" if platform.machine() == "aarch64" else "x86_64"
    wheels = (
        TorchBuild(
            version=f"{release_with(newest)}+cu{cuda[0]}{cuda[1]}",
            cuda=cuda,
            architectures=tuple(f"sm_{sm}" for sm in codes[host]),
        )
        for cuda, newest, codes in _WHEELS
    )
    return [wheel for wheel in wheels if all(map(wheel.has_kernels_for, capabilities))]


def pip_command(wheel: TorchBuild) -> str:
    """Return the command that installs a wheel. Without the `+cu` part, pip would keep the build that is there."""
    index = f"https://download.pytorch.org/whl/{wheel.version.partition('+')[2]}"
    return f"pip install torch=={wheel.version} --index-url {index}"

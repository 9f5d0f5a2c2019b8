"""Whether the driver and the installed torch can use this machine's GPUs, and which of them a run takes.

The `*_problem` functions are pure. The others read the machine, through `discovery.survey` and
`torch_build.installed_torch` alone. Nothing here imports torch or creates a CUDA context.
"""

from collections.abc import Mapping, Sequence

from loadmaster.config.devices import Device, is_taken
from loadmaster.config.errors import Log, RunError
from loadmaster.hardware import discovery, torch_build
from loadmaster.hardware.discovery import Survey
from loadmaster.hardware.slurm import slurm_job
from loadmaster.hardware.torch_build import MIN_DRIVER, TorchBuild, pip_command, published_wheels
from loadmaster.hardware.visibility import hides_all, is_mig, visible

_OR_CPU = "To use the CPU, add --devices cpu."


def driver_problem(survey: Survey, environment: Mapping[str, str]) -> RunError | None:
    """Say why NVIDIA GPUs that are here cannot be reached, unless they were hidden on purpose or never granted."""
    if survey.failure is None or hides_all(environment) or not_granted(survey, environment):
        return None
    return RunError(survey.failure.problem, f"{survey.failure.fix} {_OR_CPU}")


def not_granted(survey: Survey, environment: Mapping[str, str]) -> str | None:
    """Return a note if the machine has NVIDIA GPUs, but this container or Slurm job was given none."""
    if survey.failure is None:
        return None
    job = slurm_job(environment)
    if job and not (job.text("JOB_GPUS", "STEP_GPUS", "GPUS_ON_NODE") or environment.get("CUDA_VISIBLE_DEVICES")):
        return "This machine has NVIDIA GPUs, but this Slurm job was given none. To get one, add --gres=gpu:1."
    if survey.container_without_gpus:
        return "This machine has NVIDIA GPUs, but this container was given none. To get them, run it with --gpus all."
    return None


def amd_problem(survey: Survey, build: TorchBuild | None, environment: Mapping[str, str]) -> RunError | None:
    """Say so if the GPU that the user must mean is AMD's."""
    if any(survey.gpus) or hides_all(environment):
        return None
    if survey.amd_gpus:
        found = f"this machine's GPUs are AMD's ({', '.join(dict.fromkeys(survey.amd_gpus))})"
    elif build and build.rocm:
        found = f"torch {build.version} is built for ROCm, which is for AMD GPUs"
    else:
        return None
    return RunError(f"{found}, and Loadmaster supports only NVIDIA's.", f"use a machine with NVIDIA GPUs. {_OR_CPU}")


def build_problem(survey: Survey, build: TorchBuild | None, gpus: Sequence[Device]) -> RunError | None:
    """Say why torch cannot start CUDA: it was built without it, or for a newer driver."""
    if build is None or not gpus or build.runs_on_driver(survey.cuda):
        return None
    if build.cuda is None or survey.cuda is None:
        cause = f"{build}, cannot use {_names(gpus)}."
    else:
        cause = (
            f"torch {build.version} is built for CUDA {build.cuda[0]}.{build.cuda[1]}, but driver {survey.driver} "
            f"goes only up to CUDA {survey.cuda[0]}.{survey.cuda[1]}."
        )
    return RunError(cause, _torch_fix(survey, build, gpus))


def architecture_problem(survey: Survey, build: TorchBuild | None, gpus: Sequence[Device]) -> RunError | None:
    """Say which of `gpus` torch has no kernels for."""
    lacking = _without_kernels(survey, build, gpus)
    if build is None or not lacking:
        return None
    needed = ", ".join(dict.fromkeys(f"sm_{round((gpu.capability or 0) * 10)}" for gpu in lacking))
    return RunError(f"{build}, has no {needed} kernels for {_names(lacking)}.", _torch_fix(survey, build, gpus))


def torch_problem(devices: Sequence[Device]) -> RunError | None:
    """Say why the installed torch cannot run on these devices. CPU workers and described GPUs have no problem."""
    gpus = [device for device in devices if device.is_gpu and device.uuid]
    if not gpus:
        return None
    survey, build = discovery.survey(), torch_build.installed_torch()
    return build_problem(survey, build, gpus) or architecture_problem(survey, build, gpus)


def usable_gpus(environment: Mapping[str, str], log: Log, *, named: bool) -> list[Device]:
    """List the visible GPUs that a run may take. Returns none only where the CPU is right, and else raises.

    Unless the user `named` GPUs, those that cannot work with the others are left out, and `log` hears of them.
    """
    if hides_all(environment):
        return []
    survey, build = discovery.survey(), torch_build.installed_torch()
    if problem := driver_problem(survey, environment) or amd_problem(survey, build, environment):
        raise problem
    if note := not_granted(survey, environment):
        log(note)
    for lost in survey.lost:
        log(f"{lost}, so it is left out.")
    gpus = visible(survey.gpus, environment)
    if any(survey.gpus) and not gpus:
        raise RunError(
            f"no GPU is visible (CUDA_VISIBLE_DEVICES={environment.get('CUDA_VISIBLE_DEVICES')}), though this machine "
            f"has {_names([instances[0] for instances in survey.gpus if instances])}.",
            f"list each GPU once in CUDA_VISIBLE_DEVICES, by nvidia-smi's numbers, or unset it. {_OR_CPU}",
        )
    if named:
        return gpus
    lacking = _without_kernels(survey, build, gpus)
    if len(lacking) < len(gpus) and (problem := architecture_problem(survey, build, gpus)):
        log(f"{problem.problem} {'It is' if len(lacking) == 1 else 'They are'} left out.")
        gpus = [gpu for gpu in gpus if gpu not in lacking]
    kept = [gpu for gpu in gpus if not is_mig(gpu)] or sorted(gpus, key=is_taken)[:1]
    for gpu in gpus:
        if gpu not in kept:
            log(f"{gpu} is a MIG instance, which cannot train with another GPU, so it is left out.")
    return kept


def _without_kernels(survey: Survey, build: TorchBuild | None, gpus: Sequence[Device]) -> list[Device]:
    return [gpu for gpu in gpus if build and not build.has_kernels_for(gpu.capability, survey.cuda)]


def _torch_fix(survey: Survey, build: TorchBuild, gpus: Sequence[Device]) -> str:
    wheels = published_wheels(build, [gpu.capability for gpu in gpus])
    if wheel := next((each for each in wheels if each.runs_on_driver(survey.cuda)), None):
        return f"run `{pip_command(wheel)}`. {_OR_CPU}"
    if build.cuda and all(build.has_kernels_for(gpu.capability) for gpu in gpus):
        return f"{_driver_update(build)}. {_OR_CPU}"
    if wheels:
        return f"{_driver_update(wheels[0])}, and run `{pip_command(wheels[0])}`. {_OR_CPU}"
    # Each may have a wheel, but no wheel has them all.
    for gpu in _without_kernels(survey, build, gpus) or gpus:
        if published_wheels(build, [gpu.capability]):
            return f"no wheel suits all of these GPUs. For --devices {gpu.index}, {_torch_fix(survey, build, [gpu])}"
    listed = ";".join(dict.fromkeys(str(gpu.capability) for gpu in gpus))
    return f"install NVIDIA's build of torch for this GPU, or build it with TORCH_CUDA_ARCH_LIST='{listed}'. {_OR_CPU}"


def _driver_update(build: TorchBuild) -> str:
    """Ask only for CUDA's major version, within which a build runs on any driver."""
    major, _ = build.cuda or (0, 0)
    release = f" ({MIN_DRIVER[major]} or newer)" if major in MIN_DRIVER else ""
    return f"update the driver to one for CUDA {major}.0{release}"


def _names(gpus: Sequence[Device]) -> str:
    if len(gpus) > 1 and len({gpu.name for gpu in gpus}) == 1:
        return f"GPUs {','.join(str(gpu.index) for gpu in gpus)} ({gpus[0].name})"
    return ", ".join(map(str, gpus))

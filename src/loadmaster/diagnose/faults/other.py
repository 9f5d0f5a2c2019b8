"""What is reported in the same form, though it is not a fault of a launch."""

from loadmaster.diagnose.fault import Fault

NOT_CHECKED = Fault(
    code="not-checked",
    summary="`check` could not find a file or know a value. The rest is still checked.",
    fix="run the check in the folder, and with the variables, that the launch will have.",
)

BROKEN_DRIVER = Fault(
    code="broken-driver",
    summary="`check`: this machine has NVIDIA GPUs, but their driver is missing, mismatched or closed to this user.",
    fix="make `nvidia-smi` work; after a driver update, reboot.",
)

LOST_GPU = Fault(
    code="lost-gpu",
    summary="`check`: a GPU does not answer, as when it has fallen off the bus. The others are still used.",
    fix="look for an Xid error in `sudo dmesg`, and reset the GPU with `sudo nvidia-smi -r` or reboot.",
)

DRIVER_MISMATCH = Fault(
    code="driver-mismatch",
    summary="`check`: the installed torch was built without CUDA, or for a newer driver.",
    fix="install a build of torch for the CUDA version that nvidia-smi shows, or update the driver.",
)

UNSUPPORTED_GPU = Fault(
    code="unsupported-gpu",
    summary="`check`: the installed torch has no kernels for a GPU's architecture, or the GPU is AMD's.",
    fix="install the build of torch that the finding names, or use other GPUs.",
)

MODEL_MOVED = Fault(
    code="model-moved",
    summary="`rehearse`: a library moved the model from the GPU that it was loaded on.",
    fix="choose the GPU with CUDA_VISIBLE_DEVICES, or pass device_placement=False to Accelerator.",
)

CANNOT_SIMULATE = Fault(
    code="cannot-simulate",
    summary="`rehearse`: an operation cannot be simulated.",
    fix="try --compute, or leave that part out of the rehearsal.",
)

SCRIPT_ERROR = Fault(
    code="script-error",
    summary="`rehearse`: the script failed in a way that is not in this list.",
    fix="see the traceback. If the cause is a made-up value or a skipped command, see the notes below.",
)

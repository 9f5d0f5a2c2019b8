"""What the few library functions return on which a training script decides about its devices."""

import json
from collections.abc import Sequence
from typing import Any

from loadmaster.diagnose.commands.flags import key
from loadmaster.diagnose.commands.words import is_known
from loadmaster.diagnose.scripts.values import (
    UNKNOWN,
    Arguments,
    Instance,
    Name,
    Rank,
    Runtime,
    ScriptCall,
    from_text,
    is_plain,
)

SETS_VARIABLE = "os.putenv"
FIRST_GPU = Name("torch.cuda.current_device()")  # Before anything has chosen the rank's own.
_PARSERS = {"parse_args", "parse_known_args", "parse_args_into_dataclasses", "parse_args_and_config"}
_RANKS = {"process_index", "local_process_index", "local_rank", "get_rank"}
_CHOOSERS = ("set_device", "set_device_index", "Accelerator", "PartialState", "TrainingArguments", "Trainer", "Fabric")


def chooses_device(call: ScriptCall) -> bool:
    """Say whether a bare `cuda` means the rank's own GPU from here on."""
    by_trl = call.name.startswith("trl.") and call.last.endswith("Config")
    parsed = call.last in {"parse_args_into_dataclasses", "parse_args_and_config"}
    return call.last.endswith(_CHOOSERS) or by_trl or parsed or call.name.startswith("deepspeed.init")


class Library:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.environment = dict(runtime.environment)
        self.defaults: dict[str, Any] = {}  # Of the script's flags.
        self._flags_of: dict[str, str] = {}

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Arguments | Instance) and name in owner.assigned:
            return owner.assigned[name]
        if owner == Name("sys") and name == "argv":
            return self.runtime.argv
        if isinstance(owner, ScriptCall) and name in owner.keywords:
            return owner.keywords[name]
        of_accelerate = isinstance(owner, ScriptCall) and owner.last in {"Accelerator", "PartialState"}
        if (name in _RANKS and name != "get_rank") or (
            name == "device" and (of_accelerate or isinstance(owner, Arguments))
        ):
            own = self.environment.get("LOCAL_RANK", UNKNOWN)
            return self._option(name) if name == "device" and name in self.defaults else own
        if name in {"num_processes", "world_size"} and of_accelerate:
            return self._world_size()
        if isinstance(owner, Arguments):
            return self._option(name)
        if isinstance(owner, ScriptCall):
            return Name(f"{owner.name}().{name}")
        return Name(f"{owner.dotted if isinstance(owner, Name) else '?'}.{name}")

    def _option(self, name: str) -> Any:
        given = self.runtime.options.get(self._flags_of.get(name, name))
        if given is None:
            return self.defaults.get(name, UNKNOWN)
        return from_text(given.value) if is_known(given.value) else UNKNOWN

    def flags(self) -> dict[str, Any]:
        return {name: self._option(name) for name in self.runtime.options}

    def _world_size(self) -> Any:
        size = self.environment.get("WORLD_SIZE", "1")
        return from_text(size) if isinstance(size, str) else size

    def result(self, call: ScriptCall, earlier: Sequence[ScriptCall]) -> Any:
        """Return a call's result, or the call itself if nothing more is known."""
        first, gpus, capability = call.given(0, ""), self.runtime.gpus, self.runtime.capability
        if call.last == "add_argument":
            self._declare(call)
        if call.last in _PARSERS:
            return Arguments()
        match call.name:
            case "os.getenv" | "os.environ.get" if isinstance(first, str):
                return self.environment.get(first, call.given(1, "default"))
            case "os.putenv" if isinstance(first, str):
                self.environment[first] = call.given(1, "") if call.certain else UNKNOWN
            case "int" | "str" if isinstance(first, Rank):
                return first
            case "int" if isinstance(first, str | int):
                return number if isinstance(number := from_text(str(first)), int) else UNKNOWN
            case "str" | "bool" if call.arguments and is_plain(first):
                return str(first) if call.name == "str" else bool(first)
            case "dict" if not call.arguments and not call.open_ended:
                return dict(call.keywords)
            case "json.loads" if isinstance(first, str) and first.startswith("{"):
                return as_dict(first)
            case "getattr" if isinstance(call.given(1, ""), str):
                return self.attribute(first, call.arguments[1])
            case "torch.device" if len(call.arguments) == 2:
                index = call.arguments[1]
                return f"{first}:{index}" if type(index) is int else index
            case "torch.device":
                return first
            case "torch.cuda.is_available" | "torch.cuda.is_bf16_supported" if gpus:
                emulated = call.last == "is_available" or call.given(0, "including_emulation") is not False
                return True if emulated else UNKNOWN if capability is None else capability >= 8
            case "torch.cuda.device_count" if gpus:
                return gpus
            case "torch.cuda.get_device_capability" if capability:
                return tuple(divmod(round(capability * 10), 10))
            case "torch.cuda.get_device_properties" if capability:
                return Instance(dict(zip(("major", "minor"), divmod(round(capability * 10), 10), strict=True)), {})
            case "accelerate.infer_auto_device_map" | "accelerate.utils.infer_auto_device_map":
                return UNKNOWN if "max_memory" in call.keywords else "auto"
            case "torch.cuda.current_device":
                return self.environment.get("LOCAL_RANK", UNKNOWN) if any(map(chooses_device, earlier)) else FIRST_GPU
            case "torch.distributed.get_world_size":
                return self._world_size()
            case "torch.distributed.get_rank":
                return self.environment.get("RANK", UNKNOWN)
        return call

    def _declare(self, call: ScriptCall) -> None:
        flags = [key(each) for each in call.arguments if isinstance(each, str) and each.startswith("--")]
        action, name = call.keywords.get("action"), call.keywords.get("dest", flags[0] if flags else None)
        if not flags or not isinstance(name, str):
            return
        given = next((flag for flag in flags if flag in self.runtime.options), None)
        if action == "store_false":
            self.defaults[name], self._flags_of[name] = given is None, ""
        else:
            self.defaults[name] = call.keywords.get("default", False if action == "store_true" else None)
            self._flags_of[name] = given or name


def as_dict(value: Any) -> Any:
    """Return a dict that may have been written as JSON, as on a command line."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return UNKNOWN

"""What each launcher makes of its flags, its config and the environment."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from loadmaster.diagnose.commands.command import Command
from loadmaster.diagnose.commands.configs import default_accelerate_config, read_config, text_at
from loadmaster.diagnose.commands.flags import Flags, Setting, is_true, leading_flags
from loadmaster.diagnose.commands.words import is_known, whole_number
from loadmaster.diagnose.files import Unreadable, read_text

DEFAULT_PORT = "29500"
ALL_VISIBLE = "auto"  # As a number of processes.
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate-launch",
    "accelerate.commands.accelerate_cli": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
_PYTHON_SWITCHES = {*"bBdEiIOPqsSuvx", "OO"}
_TORCHRUN_SWITCHES = {"standalone", "module", "no_python", "run_path", "virtual_local_rank", "use_env"}
_DEEPSPEED_SWITCHES = {
    *("module", "no_python", "no_local_rank", "no_ssh", "no_ssh_check", "force_multi", "save_pid", "quiet", "q"),
    *("bind_cores_to_rank", "elastic_training"),
}
_ACCELERATE_SWITCHES = {
    *("quiet", "q", "cpu", "multi_gpu", "tpu", "enable_cpu_affinity", "use_deepspeed", "use_fsdp", "use_megatron_lm"),
    *("use_parallelism_config", "same_network", "module", "no_python", "debug", "downcast_bf16", "fp16", "use_xpu"),
    *("dynamo_use_fullgraph", "dynamo_use_dynamic", "dynamo_use_regional_compilation", "fp8_use_autocast_during_eval"),
    *("tpu_cluster", "no_tpu_cluster", "tpu_use_sudo", "ipex"),
}
_TRL_SCRIPTS = {"sft", "dpo", "grpo", "kto", "reward", "rloo"}


@dataclass(frozen=True, kw_only=True)
class Launch:
    launcher: str
    flags: Flags = field(default_factory=Flags)
    script_at: int  # The word that names the script, after which its own arguments follow.
    module: bool = False
    distributed: bool = False  # Whether processes are given a rank.
    processes: Setting | None = None  # Of all `nodes` together. None is one.
    nodes: int | None = 1
    gpu_ids: Setting | None = None  # What the launcher puts in place of CUDA_VISIBLE_DEVICES.
    port: Setting | None = None
    port_may_move: bool = False  # New versions find another port by themselves, and old ones fail.
    precision: Setting | None = None
    sharding: Setting | None = None  # "FSDP", "FSDP2", or "ZeRO-" and its stage.
    deepspeed_config: str | None = None
    cpu: bool = False
    elsewhere: bool = False  # It starts on the hosts of a hostfile.


@dataclass(frozen=True)
class _Invocation:
    command: Command
    start: int  # The launcher's first argument.
    visible: int | None  # GPUs, as the launcher counts them.
    installed: int | None
    unchecked: list[str]


def read_launch(command: Command, visible: int | None, installed: int | None, unchecked: list[str]) -> Launch:
    identified = identify_launcher(command.words)
    assert identified is not None
    return _READERS[identified[0]](_Invocation(command, identified[1], visible, installed, unchecked))


def identify_launcher(words: Sequence[str]) -> tuple[str, int] | None:
    name, start = Path(words[0]).name if words else "", 1
    runs_a_launcher = len(words) > 2 and words[1] == "-m" and words[2] in _MODULES  # As after $PYTHON.
    if runs_a_launcher or re.fullmatch(r"i?python[\d.]*", name):
        while start < len(words) and words[start].startswith("-") and words[start] not in {"-m", "-c", "-"}:
            start += 1 if words[start][1:] in _PYTHON_SWITCHES or len(words[start]) > 2 else 2
        first, second, *_ = *words[start : start + 2], "", ""
        if first in {"", "-c", "-"} or (
            first == "-m" and second in {"pip", "venv", "pytest", "torch.utils.collect_env"}
        ):
            return None
        if first != "-m" or second not in _MODULES:
            return "python", start
        name, start = _MODULES[second], start + 2
    if name == "accelerate":
        return ("accelerate", start + 1) if words[start : start + 1] == ["launch"] else None
    if name == "trl":
        return ("trl", start) if set(words[start : start + 1]) & _TRL_SCRIPTS else None
    if name.endswith(".py"):
        return "python", 0
    launcher = {"torchrun": "torchrun", "deepspeed": "deepspeed", "ds": "deepspeed", "accelerate-launch": "accelerate"}
    return (launcher[name], start) if name in launcher else None


def _python(call: _Invocation) -> Launch:
    module = call.command.words[call.start] == "-m"
    return Launch(launcher="python", script_at=call.start + 1 if module else call.start, module=module)


def _torchrun(call: _Invocation) -> Launch:
    aliases = {"m": "module", "nproc": "nproc_per_node"}
    flags = leading_flags(call.command.words, call.start, _TORCHRUN_SWITCHES, aliases)

    def setting(name: str) -> Setting | None:
        variable = f"PET_{name.upper()}"
        value = call.command.environment.get(variable)
        return flags.setting(name) or (Setting(value, f"{variable}={value}", f"--{name}") if value else None)

    endpoint, backend, rank = setting("rdzv_endpoint"), setting("rdzv_backend"), setting("node_rank")
    static = backend is None or backend.value == "static"
    port = setting("master_port") or Setting(DEFAULT_PORT, "torchrun's default", "--master_port")
    if endpoint:
        number = endpoint.value.rpartition(":")[2] if ":" in endpoint.value else "29400"
        port = Setting(number, endpoint.origin, endpoint.flag)
    one_node = (setting("nnodes") or Setting("1", "")).value in {"1", "1:1"}
    # Only the first node listens, and with c10d a node that finds the port taken joins whoever has it.
    listens = not setting("standalone") and (rank is None or rank.value == "0") and (static or (endpoint and one_node))
    return Launch(
        launcher="torchrun",
        flags=flags,
        script_at=flags.end,
        module="module" in flags.given,
        distributed=True,
        processes=setting("nproc_per_node"),
        port=port if listens else None,
        port_may_move=one_node and not endpoint and not setting("master_port"),
    )


def _deepspeed(call: _Invocation) -> Launch:
    aliases = {"H": "hostfile", "i": "include", "e": "exclude", "num_accelerators": "num_gpus"}
    flags = leading_flags(call.command.words, call.start, _DEEPSPEED_SWITCHES, aliases)
    hosts = _hosts(flags.get("hostfile"), call) if "hostfile" in flags.given else None
    count, gpu_ids = flags.setting("num_gpus"), None
    if count and (number := whole_number(count.value)):
        gpu_ids = Setting(",".join(map(str, range(min(number, 4096)))), count.origin, count.flag)
    elif chosen := flags.setting("include") or flags.setting("exclude"):
        slots = chosen.value.split("@")[0].partition(":")[2]
        if "include" not in flags.given or not slots:
            left_out = slots.split(",") if slots else ()
            slots = ",".join(str(index) for index in range(call.installed or 0) if str(index) not in left_out)
        slots = slots if is_known(chosen.value) else chosen.value
        gpu_ids = Setting(slots, chosen.origin, chosen.flag) if slots else None
    if not count and not gpu_ids and hosts:
        count = Setting(str(max(hosts)), f"slots={max(hosts)} in {flags.get('hostfile')}", "--num_gpus")
    return Launch(
        launcher="deepspeed",
        flags=flags,
        script_at=flags.end,
        module="module" in flags.given,
        distributed=True,
        processes=count or Setting(ALL_VISIBLE, "deepspeed's default"),
        gpu_ids=gpu_ids,
        port=flags.setting("master_port") or Setting(DEFAULT_PORT, "deepspeed's default", "--master_port"),
        elsewhere=bool(hosts),
    )


def _hosts(name: str, call: _Invocation) -> list[int]:
    try:
        return [
            int(slots) for slots in re.findall(r"(?m)^[^#\s]+\s+slots=(\d{1,6})", read_text(call.command.folder / name))
        ]
    except Unreadable as reason:
        call.unchecked.append(f"The hostfile {name} {reason}.")
        return []


def _accelerate(call: _Invocation) -> Launch:
    flags = leading_flags(
        call.command.words, call.start, _ACCELERATE_SWITCHES, {"m": "module", "config": "config_file"}
    )
    return _accelerated(call, flags, flags.get("config_file"), flags.end)


def _trl(call: _Invocation) -> Launch:
    """Read a `trl` command, whose flags for accelerate stand among the script's."""
    flags = leading_flags(call.command.words, call.start + 1, _ACCELERATE_SWITCHES, {})
    profile = flags.get("accelerate_config")
    if profile and not profile.endswith((".yaml", ".yml")):
        call.unchecked.append(f"TRL's own accelerate config {profile} was not read.")
        profile = ""
    return _accelerated(call, flags, profile, call.start, launcher="trl")


def _accelerated(call: _Invocation, flags: Flags, named: str, script_at: int, launcher: str = "accelerate") -> Launch:
    """Lay accelerate's flags over its config. Only with no config at all does it count the GPUs itself."""
    default = None if "cpu" in flags.given else default_accelerate_config(call.command.environment)
    name = named or str(default or "")
    config = read_config(name, call.command.folder, call.unchecked) if name else None

    def setting(key: str, section: str | None = None) -> Setting | None:
        value = text_at(config, *filter(None, (section, key)))
        return flags.setting(key) or (
            None if value is None else Setting(value, f"{key}: {value} in {name}", f"--{key}")
        )

    kinds = {
        "use_deepspeed": "DEEPSPEED",
        "use_fsdp": "FSDP",
        "multi_gpu": "MULTI_GPU",
        "use_megatron_lm": "MEGATRON_LM",
    }
    by_flag = next((Setting(kind, f"--{flag}") for flag, kind in kinds.items() if flag in flags.given), None)
    kind = by_flag or setting("distributed_type") or Setting("NO", "")
    processes, machines = setting("num_processes"), setting("num_machines")
    distributed = kind.value.upper() in kinds.values()
    if not name:
        processes = processes or Setting(
            str(call.visible or ALL_VISIBLE), "one for each GPU, by default", "--num_processes"
        )
        distributed = distributed or (processes.value != "1" and call.visible != 1)
    elif config is None:  # It could not be read, so the flags are all that is known.
        distributed = distributed or not (processes and processes.value == "1")
        processes = processes or Setting(ALL_VISIBLE, name)
    sharding = None
    if kind.value.upper() == "FSDP":
        version = setting("fsdp_version", "fsdp_config")
        sharding = Setting("FSDP2" if version and version.value == "2" else "FSDP", kind.origin)
    elif kind.value.upper() == "DEEPSPEED":
        stage = setting("zero_stage", "deepspeed_config") or Setting("2", kind.origin)
        sharding = Setting(f"ZeRO-{stage.value}", stage.origin)
    ids, rank = setting("gpu_ids"), setting("machine_rank")
    file = setting("deepspeed_config_file", "deepspeed_config") if kind.value.upper() == "DEEPSPEED" else None
    nodes = whole_number(machines.value) if machines else 1
    port = setting("main_process_port") or Setting(DEFAULT_PORT, "accelerate's default", "--main_process_port")
    return Launch(
        launcher=launcher,
        flags=flags,
        script_at=script_at,
        module="module" in flags.given,
        distributed=distributed,
        processes=processes,
        nodes=nodes or None,
        gpu_ids=ids if ids and ids.value != "all" else None,
        port=port if distributed and (nodes == 1 or rank is None or rank.value == "0") else None,
        port_may_move=nodes == 1,
        precision=setting("mixed_precision"),
        sharding=sharding,
        deepspeed_config=file.value if file else None,
        cpu="cpu" in flags.given or is_true(text_at(config, "use_cpu")) or kind.value.upper() == "MULTI_CPU",
    )


_READERS: dict[str, Callable[[_Invocation], Launch]] = {
    "python": _python,
    "torchrun": _torchrun,
    "deepspeed": _deepspeed,
    "accelerate": _accelerate,
    "trl": _trl,
}

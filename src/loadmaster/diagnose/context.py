"""Everything that is known about one launch on one machine. The catalogue's rules read this, and nothing else."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from loadmaster.config.devices import Device
from loadmaster.diagnose.commands.command import Command
from loadmaster.diagnose.commands.configs import read_config, text_at
from loadmaster.diagnose.commands.flags import Setting, all_flags, is_true
from loadmaster.diagnose.commands.launchers import ALL_VISIBLE, Launch, read_launch
from loadmaster.diagnose.commands.words import is_known, shown, whole_number
from loadmaster.diagnose.files import Unreadable, read_text
from loadmaster.diagnose.scripts.library import SETS_VARIABLE
from loadmaster.diagnose.scripts.values import UNKNOWN, Name, Rank, Runtime, ScriptCall, from_text
from loadmaster.hardware.visibility import Resolved, resolve

if TYPE_CHECKING:  # `explain` shares the catalogue, and needs nothing that looks at a machine or a script.
    from loadmaster.diagnose.target import Target

VISIBLE = "CUDA_VISIBLE_DEVICES"
_FSDP_WRAPPERS = {"FullyShardedDataParallel": "FSDP", "FullyShardedDataParallelPlugin": "FSDP", "fully_shard": "FSDP2"}
_STARTS_CUDA = re.compile(
    r"torch\.cuda\.(is_available|init|current_device|set_device|get_device_\w+|mem_get_info|synchronize|is_bf16_supported"
    r"|current_stream|Stream|\w+Tensor|reset_peak_memory_stats)|torch\.accelerator\.is_available|.*\.cuda"
    r"|(.*\.)?(Accelerator|PartialState|\w*TrainingArguments|parse_args_into_dataclasses)|trl\.(SFT|DPO|GRPO)Config"
)


@dataclass(frozen=True)
class ScriptValue:
    """A value that the script is given or gives, under one of the names that the libraries share."""

    name: str
    value: Any
    origin: str
    call: ScriptCall | None = None

    @property
    def certain(self) -> bool:
        return self.call is None or self.call.certain


@dataclass
class LaunchContext:
    target: "Target"
    command: Command
    inherited: Mapping[str, str]  # The environment before the command or its script changes it.
    unchecked: list[str] = field(default_factory=list)  # What could not be checked.

    @cached_property
    def launch(self) -> Launch:
        seen = self.gpus_of(self.command.environment.get(VISIBLE))
        return read_launch(self.command, len(seen) if seen else None, len(self.target.gpus) or None, self.unchecked)

    @property
    def runs_here(self) -> bool:
        """Whether it starts on this machine: not as a new batch job, nor on a hostfile's hosts."""
        return (self.command.job is None or "SLURM_JOB_ID" in self.inherited) and not self.launch.elsewhere

    # The GPUs.

    def resolved(self, setting: str | None) -> Resolved | None:
        """Resolve a list of visible GPUs, if it can be known. A described machine has whichever UUIDs it names."""
        gpus = self.target.gpus
        if not gpus or not is_known(setting or ""):
            return None
        if setting and self.target.described:
            ids = dict.fromkeys(entry.strip() for entry in setting.split(",") if re.match(r"\s*(GPU|MIG)-", entry))
            named = [[replace(gpu[0], uuid=uuid)] for gpu, uuid in zip(gpus, ids, strict=False)]
            gpus = [*named, *gpus[len(named) :]]
        return resolve(gpus, setting)

    def gpus_of(self, setting: str | None) -> list[Device] | None:
        found, step = self.resolved(setting), self.command.step
        limit = (step and step.gpus_per_task) or self.allocated
        return None if found is None else found.devices[:limit]

    @property
    def allocated(self) -> int | None:
        """The GPUs that Slurm gives on each node."""
        asked = self.command.step or self.command.job
        return asked.gpus if asked else None

    @cached_property
    def outer_choices(self) -> list[Setting]:
        value = self.command.environment.get(VISIBLE)
        own = [] if value is None else [Setting(value, f"{VISIBLE}={value}")]
        return own + ([self.launch.gpu_ids] if self.launch.gpu_ids else [])

    @property
    def _launcher_gpus(self) -> list[Device] | None:
        return self.gpus_of(self.outer_choices[-1].value if self.outer_choices else None)

    @cached_property
    def choices(self) -> list[Setting]:
        """Each setting of the visible GPUs, in order. A later one replaces an earlier one, and does not narrow it."""
        early = [call for call in self.visibility_calls if not self.started_cuda_before(call) and call.certain]
        values = [(call, call.arguments[1]) for call in early if isinstance(call.arguments[1], str)]
        return self.outer_choices + [
            Setting(value, f"{VISIBLE}={value} in {self.origin(call)}") for call, value in values
        ]

    @cached_property
    def gpus(self) -> list[Device] | None:
        """What each process sees. None if that is not known."""
        flags = {name: each.value for name, each in self.options.items()}
        by_flag = flags.get("device") == "cpu" or is_true(flags.get("cpu"))
        if self.target.on_cpu or self.launch.cpu or by_flag or is_true(self.value("use_cpu", "no_cuda")):
            return []
        early = [call for call in self.visibility_calls if not self.started_cuda_before(call)]
        if early and not (early[-1].certain and isinstance(early[-1].arguments[1], str)):
            return None
        return self.gpus_of(self.choices[-1].value if self.choices else None)

    @property
    def listed(self) -> list[str]:
        """The entries of the list of visible GPUs, if there is one and all of them are numbers."""
        setting = self.choices[-1].value if self.choices and not self.visibility_calls else ""
        return setting.split(",") if re.fullmatch(r"\d+(,\d+)*", setting) else []

    @cached_property
    def intended_gpus(self) -> list[str] | None:
        """The GPUs meant by a list in a spelling that CUDA misreads, such as `0-3`, `[0,1]` or `0 1`."""
        setting = self.choices[-1].value if self.choices else ""
        if not is_known(setting) or re.search(r"GPU-|MIG-|(?<!\d)-\d", setting):
            return None
        if all(entry.strip().isdecimal() or not entry.strip() for entry in setting.split(",")):
            return None
        spans = re.findall(r"(\d{1,3})(?:(?:-|\.\.)(\d{1,3}))?", setting)
        numbers = dict.fromkeys(
            str(each) for first, last in spans for each in range(int(first), int(last or first) + 1)
        )
        meant = [number for number in numbers if int(number) < len(self.target.gpus)]
        return meant if meant and self.gpus_of(",".join(meant)) != self.gpus_of(setting) else None

    @property
    def used(self) -> list[Device]:
        """The GPUs that the run works on. One process works on the first, unless it spreads itself."""
        spreads = self.processes == 1 and (self.device_maps or self.trainers)
        return (self.gpus or [])[: None if spreads else self.processes]

    # The processes.

    @cached_property
    def started(self) -> int | None:
        """The processes that one launcher starts on its node."""
        launch = self.launch
        if not launch.distributed or launch.processes is None:
            return 1
        if launch.processes.value in {ALL_VISIBLE, "gpu"}:
            return len(self._launcher_gpus or ()) or None
        total = whole_number(launch.processes.value)
        return total // launch.nodes if total and launch.nodes else None

    @property
    def tasks(self) -> int | None:
        """How many times srun starts the command on each node."""
        return self.command.step.tasks if self.command.step else 1

    @property
    def processes(self) -> int | None:
        """The processes on each node."""
        return self.tasks and self.started and self.tasks * self.started

    @cached_property
    def multi_rank(self) -> bool:
        """Whether the run has more than one rank. A launcher with an unknown count is taken to start several."""
        launch, step = self.launch, self.command.step
        nodes = max(launch.nodes or 2, step.nodes if step else 1, whole_number(launch.flags.get("nnodes")) or 1)
        return self.processes != 1 or (nodes > 1 and (launch.distributed or step is not None))

    @property
    def shares_gpus(self) -> bool:
        """Whether there are several ranks that see each other's GPUs, so that `cuda:0` is not each one's own."""
        bound = self.command.step and self.command.step.gpus_per_task and not self.launch.distributed
        narrowed = any(isinstance(call.given(1, ""), Rank) for call in self.visibility_calls)
        return self.multi_rank and not bound and not narrowed and (self.gpus is None or len(self.gpus) != 1)

    # The script.

    @property
    def script_name(self) -> str:
        return shown("".join(self.command.words[self.launch.script_at :][:1]))

    @cached_property
    def options(self) -> dict[str, Setting]:
        """The script's flags, over the settings of a config file that it is given."""
        words, start = self.command.words, self.launch.script_at + 1
        flags, options = all_flags(words, start), {}
        name = flags.get("config") or flags.get("config_file") or "".join(words[start:][:1])
        if name.endswith((".yaml", ".yml", ".json")) and not name.startswith("-"):
            config = read_config(name, self.command.folder, self.unchecked) or {}
            for key, value in config.items():
                reentrant = text_at(value, "use_reentrant")
                if text := text_at(config, key) or (reentrant and f'{{"use_reentrant": {reentrant.lower()}}}'):
                    options[key] = Setting(text, f"{key}: {text} in {name}")
        return options | {key: setting for key in flags.given if (setting := flags.setting(key))}

    @cached_property
    def calls(self) -> list[ScriptCall]:
        from loadmaster.diagnose.scripts.walker import calls_of

        name, launch = self.script_name, self.launch
        if launch.launcher == "trl" or "no_python" in launch.flags.given:
            return []
        paths = [f"{name.replace('.', '/')}{end}" for end in ("/__main__.py", ".py")] if launch.module else [name]
        path = next((each for each in paths[:-1] if (self.command.folder / each).is_file()), paths[-1])
        try:
            return calls_of(read_text(self.command.folder / path), self._runtime())
        except Unreadable as reason:
            self.unchecked.append(f"The script {name} {reason}." if name else "The command names no script.")
            return []

    def _runtime(self) -> Runtime:
        environment: dict[str, Any] = {
            name: value if is_known(value) else UNKNOWN for name, value in self.command.environment.items()
        }
        rank = Rank(self.multi_rank)
        size = str(max(self.processes, 2 if self.multi_rank else 1)) if self.processes else "2"
        if self.launch.distributed:
            environment |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        if self.command.step:
            environment |= {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "LOCAL_RANK": rank, "SLURM_NTASKS": size}
        if sharding := self.launch.sharding:
            environment[f"ACCELERATE_USE_{'FSDP' if 'FSDP' in sharding.value else 'DEEPSPEED'}"] = "true"
        seen = self._launcher_gpus
        return Runtime(
            environment=environment,
            options=self.options,
            argv=tuple(word if is_known(word) else UNKNOWN for word in self.command.words[self.launch.script_at :]),
            gpus=len(seen) if seen else None,
            capability=seen[0].capability if seen else None,
        )

    @cached_property
    def visibility_calls(self) -> list[ScriptCall]:
        return [call for call in self.calls if call.name == SETS_VARIABLE and call.given(0, "") == VISIBLE]

    def started_cuda_before(self, later: ScriptCall) -> ScriptCall | None:
        """Find an earlier call that starts CUDA. Importing torch does not, nor does `device_count`, which asks NVML."""
        for call in self.calls[: self.calls.index(later)]:
            targets = [
                call.keywords.get("device"),
                call.keywords.get("device_map"),
                call.last == "to" and call.given(0, ""),
            ]
            on_gpu = any(isinstance(each, str) and each.startswith(("cuda", "auto", "balanced")) for each in targets)
            holds_settings = re.search(r"^(setattr|dict|__main__\..*)$|(Config|Cfg|Args|Namespace)$", call.name)
            if _STARTS_CUDA.fullmatch(call.name) or (on_gpu and not holds_settings):
                return call
        return None

    def given(self, *names: str) -> list[ScriptValue]:
        """Find the values of these keywords in the script's calls, or in its flags if those do not settle it."""
        found = [
            ScriptValue(name, value, self.origin(call), call)
            for call in self.calls
            if call.last not in {"add_argument", "dict", "field"}
            for name, value in _keywords(call)
            if name in names
        ]
        if any(not isinstance(each.value, Name) or not each.value.dotted.startswith("?") for each in found):
            return found
        flags = [(name, self.options[name]) for name in names if name in self.options]
        return [
            ScriptValue(name, from_text(flag.value), flag.origin) for name, flag in flags if is_known(flag.value)
        ] or found

    def value(self, *names: str) -> Any:
        """Return the last value that is given under one of these names, or None."""
        return next((each.value for each in reversed(self.given(*names))), None)

    def origin(self, call: ScriptCall) -> str:
        return f"{self.script_name}, line {call.line}"

    def place(self, call: ScriptCall | None) -> dict[str, Any]:
        """Return the fields of a finding that say where it is."""
        return {"file": self.script_name, "line": call.line, "source": call.source} if call else {}

    @cached_property
    def device_maps(self) -> list[ScriptValue]:
        return [each for each in self.given("device_map") if each.value is not None and not _kept_to_own(each.call)]

    @cached_property
    def trainers(self) -> list[ScriptCall]:
        """The calls that make a trainer of transformers or TRL."""
        return [call for call in self.calls if re.fullmatch(r"(transformers|trl)\.[\w.]*Trainer|\w*Trainer", call.name)]

    @cached_property
    def deepspeed(self) -> tuple[dict[str, Any], str] | None:
        """DeepSpeed's config, and its name."""
        named = [each.value for each in self.given("deepspeed", "deepspeed_config", "hf_ds_config")]
        named += [
            call.keywords.get("config", call.keywords.get("config_params"))
            for call in self.calls
            if call.name == "deepspeed.initialize"
        ]
        folder = self.command.folder
        for source in [*named, self.launch.deepspeed_config]:
            if isinstance(source, dict):
                return source, f"the DeepSpeed config in {self.script_name}"
            if isinstance(source, str) and source and (config := read_config(source, folder, self.unchecked)):
                return config, source
        return None

    @cached_property
    def sharding(self) -> Setting | None:
        """Which engine runs in place of DDP. Under a stage that is not known, its value is `ZeRO-?`."""
        if self.deepspeed:
            config, name = self.deepspeed
            stage = text_at(config, "zero_optimization", "stage") or "0"
            if stage != "auto":
                return Setting(f"ZeRO-{stage}", f"stage {stage} in {name}")
        for each in self.given("zero_stage"):
            if isinstance(each.value, int):
                return Setting(f"ZeRO-{each.value}", each.origin)
        for call in self.calls:
            if call.last in _FSDP_WRAPPERS and call.certain:
                return Setting(_FSDP_WRAPPERS[call.last], self.origin(call))
        for each in self.given("fsdp"):
            if isinstance(each.value, str | bool | tuple) and each.value and not self.launch.sharding:
                return Setting("FSDP", each.origin)
        unread = self.launch.launcher == "deepspeed" or isinstance(self.value("deepspeed"), str)
        return self.launch.sharding or (Setting("ZeRO-?", "DeepSpeed") if unread else None)

    @property
    def shards_weights(self) -> Setting | None:
        sharding = self.sharding
        return sharding if sharding and sharding.value in {"FSDP", "FSDP2", "ZeRO-3"} else None


def _kept_to_own(call: ScriptCall | None) -> bool:
    """Say whether `max_memory` names the rank's own GPU. An automatic map uses only those that it names."""
    limits = call and call.keywords.get("max_memory")
    return isinstance(limits, dict) and any(isinstance(gpu, Rank) for gpu in limits)


def _keywords(call: ScriptCall) -> Iterator[tuple[str, Any]]:
    yield from call.keywords.items()
    for name in ("model_init_kwargs", "quantization_config"):  # TRL hands the first to from_pretrained.
        if isinstance(nested := call.keywords.get(name), dict):
            yield from nested.items()

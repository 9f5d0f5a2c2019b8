"""The job: everything the user states about what to train. No field says how devices do it."""

from dataclasses import InitVar, dataclass, replace
from typing import Any

from loadmaster.config import options as kinds
from loadmaster.config.errors import InputError
from loadmaster.config.options import choice, convert, convert_fields, either, option, real, several, whole

MAX_LENGTH_LIMIT = 2**24

_METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "full": {"lr": 5e-5, "weight_decay": 0.01, "max_grad_norm": 1.0},
    "lora": {"lr": 2e-4, "weight_decay": 0.0, "max_grad_norm": 1.0},
    "qlora": {"lr": 2e-4, "weight_decay": 0.0, "max_grad_norm": 0.3},
}


class _Default(str):
    """A value that the user did not give. It survives `replace`, and `asdict` gives the plain text."""

    __slots__ = ()

    def __deepcopy__(self, memo: Any) -> str:
        return str(self)


@dataclass(frozen=True, kw_only=True)
class Job:
    """The flags of `loadmaster train`, as fields. A field left as None is derived, and the run prints it."""

    task: str = option("sft", kinds.NAME, "The training objective. sft is supervised fine-tuning.")
    method: str = option(_Default("lora"), choice(*_METHOD_DEFAULTS), "Train all weights, or an adapter.")
    batch_size: int = option(16, whole(1, 2**20), "Examples per optimizer step, over all devices.")
    max_length: int | None = option(
        None,
        whole(2, MAX_LENGTH_LIMIT),
        "Cut conversations and pairs here, and divide text. Default: keep them whole; 2048 for text.",
    )
    epochs: float = option(
        1.0, real("a number above 0, up to a million", lambda epochs: 0 < epochs <= 10**6), "Passes over the data."
    )
    steps: int | None = option(None, whole(1, 10**12), "Optimizer steps. Overrides --epochs.")
    lr: float | None = option(None, kinds.NOT_NEGATIVE, "Peak learning rate. Default: 2e-4; 5e-5 for full.")
    weight_decay: float | None = option(
        None, kinds.NOT_NEGATIVE, "On matrices, never on biases or norms. Default: 0; 0.01 for full."
    )
    warmup: float | None = option(
        None, kinds.SHARE_OR_COUNT, "Warm-up steps, or below 1 a share of the run. Default: 3%, rounded down."
    )
    schedule: str = option("linear", choice("linear", "cosine", "constant"), "Decay after the warm-up.")
    max_grad_norm: float | None = option(
        None, kinds.NOT_NEGATIVE, "Clip the gradient to this norm; 0 is off. Default: 1; 0.3 for qlora."
    )
    seed: int = option(0, whole(0, 2**32 - 1), "Sets data order, held-out examples, adapter and dropout.")
    shuffle: bool = option(True, kinds.SWITCH, "Draw a new order each epoch.")
    precision: str = option(
        "auto",
        choice("auto", "fp32", "bf16", "bf16-mixed", "fp16-mixed"),
        "auto picks what the devices run natively.",
    )
    optimizer: str = option(
        "adamw", choice("adamw", "adamw-foreach", "adamw-8bit", "paged-adamw", "adafactor"), "adamw is fused."
    )
    lora_rank: int | None = option(None, whole(1, 2**14), "Rank of the adapter. Default: 16.")
    lora_alpha: float | None = option(None, kinds.POSITIVE, "Scale of the adapter. Default: twice the rank.")
    lora_dropout: float | None = option(None, kinds.PROBABILITY, "Dropout on the adapter's input. Default: 0.")
    lora_targets: tuple[str, ...] | None = option(
        None, several(kinds.TEXT), "Modules to adapt. Default: every linear layer but the head."
    )
    adapter: str | None = option(None, kinds.PATH, "Continue from this LoRA adapter, a folder or a hub id.")
    revision: str | None = option(None, kinds.TEXT, "A branch, tag or commit of MODEL on the hub.")
    chat_template: str | None = option(
        None, kinds.PATH, "Use this chat template: a Jinja file, or a model's folder or hub id."
    )
    add_tokens: tuple[str, ...] | None = option(
        None, several(kinds.TEXT), "Add these tokens to the vocabulary, and train their rows."
    )
    source_column: str | None = option(None, kinds.TEXT, "The column with the prompt or source text.")
    target_column: str | None = option(None, kinds.TEXT, "The column with the text to learn.")
    source_lang: str | None = option(None, kinds.TEXT, "Language code of the source. Default: its column.")
    target_lang: str | None = option(None, kinds.TEXT, "Language code of the target. Default: its column.")
    source_prefix: str | None = option(None, kinds.TEXT, "Text put before each source, as T5 expects.")
    media_folder: str | None = option(
        None, kinds.PATH, "Where the paths of images and clips start. Default: beside the data file."
    )
    line_by_line: bool = option(False, kinds.SWITCH, "Read each line of a text file as a document of its own.")
    truncate: bool = option(False, kinds.SWITCH, "Train only on the first --max-length tokens of a document.")
    train_split: str | None = option(None, kinds.TEXT, "The split of DATA to train on. Default: train.")
    eval_data: str | None = option(None, kinds.PATH, "Held-out data, in any form that DATA takes.")
    eval_split: float | str | None = option(
        None,
        either(kinds.SHARE_OR_COUNT, kinds.NAME),
        "Hold out this share or count of DATA, or evaluate on this split. 0 is off.",
    )
    keep_best: bool = option(False, kinds.SWITCH, "Keep the epoch with the lowest held-out loss.")
    save_every: int | None = option(None, whole(1), "Also save a snapshot every N steps.")
    delimiter: str | None = option(None, kinds.DELIMITER, "A table's separator. Default: found from the file.")
    encoding: str = option("utf-8", kinds.ENCODING, "Of the data files.")
    report_to: tuple[str, ...] = option(
        (), several(choice("tensorboard", "wandb", "none")), "Also log to tensorboard or wandb."
    )
    trust_remote_code: bool = option(False, kinds.SWITCH, "Run code from the model's repository.")
    overwrite: bool = option(False, kinds.SWITCH, "Replace a run in --out, once the new one is whole.")
    no_shuffle: InitVar[bool] = False  # The flag's own spelling of shuffle=False.

    def __post_init__(self, no_shuffle: bool) -> None:
        if isinstance(self.method, _Default):
            object.__setattr__(self, "method", None)  # Converting it would lose the mark.
        convert_fields(self)
        if convert("no_shuffle", no_shuffle, kinds.SWITCH):
            object.__setattr__(self, "shuffle", False)
        if self.method == "full" and self.adapter:
            raise InputError(
                f"--adapter {self.adapter} continues an adapter, but --method full trains none.",
                "use --method lora or qlora, or merge the adapter into the model first.",
            )
        if self.eval_data and isinstance(self.eval_split, float):
            raise InputError(
                f"--eval-data {self.eval_data} and --eval-split {self.eval_split:g} both say what to hold out.",
                "give one of them.",
            )

    def __deepcopy__(self, memo: Any) -> "Job":
        return self

    @property
    def states_method(self) -> bool:
        """Whether the user chose the method, by name or by describing an adapter."""
        adapter = (self.lora_rank, self.lora_alpha, self.lora_dropout, self.lora_targets, self.adapter)
        return not isinstance(self.method, _Default) or any(each is not None for each in adapter)

    def with_defaults(self, **defaults: Any) -> "Job":
        """Return this job with its method's defaults, and the given ones, in the fields left as None."""
        defaults |= _METHOD_DEFAULTS[self.method]
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

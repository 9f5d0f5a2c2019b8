"""Which chat template a run uses and saves, and the tokens at which its result stops."""

import datetime
import itertools
import shlex
from collections.abc import Callable
from typing import Any

from loadmaster.data.encoding import Encoded
from loadmaster.data.template import PLAIN_TEMPLATE, ChatTemplate, InexpressibleError, read_template, templates_by_use
from loadmaster.errors import InputError, listing
from loadmaster.models.source import ModelSource
from loadmaster.models.tokenizer import ROUGH


def use_template(
    name: str, source: ModelSource, tokenizer: Any, today: datetime.datetime, log: Callable[[str], None]
) -> None:
    """Gives the tokenizer the template of --chat-template, and names the markers that it has no tokens for."""
    if source.encoder_decoder:
        raise InputError(
            f"--chat-template {name} is for a causal model, but {source.name} is an encoder-decoder.",
            "leave it out; --source-prefix puts text before each source.",
        )
    tokenizer.chat_template = read_template(name)
    template, _ = templates_by_use(tokenizer.chat_template, tokenizer, today)
    try:
        markers, (written, stop, _) = template.markers, template.ending
    except InexpressibleError as error:
        raise InputError(f"--chat-template {name} {error}.", "give another template.") from None
    if not markers or tokenizer.name_or_path == ROUGH:
        return
    replaced = stop == template.eos and any(marker in written for marker in markers)
    log(
        f"{listing(markers)} of --chat-template {name} are not tokens of this tokenizer, so they are read as "
        f"ordinary text{f', and responses end on {stop}' if replaced else ''}. "
        f"--add-tokens {shlex.quote(','.join(markers))} makes them tokens."
    )


class StopTokens:
    """Gathers the ids on which the targets of the training data end."""

    def __init__(self) -> None:
        self._answer: list[int] = []
        self._seen: dict[tuple[int, ...], None] = {}

    @property
    def ids(self) -> list[int]:
        """The one that ends a plain answer comes first."""
        return list(dict.fromkeys(itertools.chain(self._answer, *self._seen)))

    def add(self, sequences: list[Encoded]) -> None:
        self._seen |= dict.fromkeys([each.stop_ids for each in sequences])

    def settle(self, template: ChatTemplate, tokenizer: Any, processor: Any) -> None:
        """Leaves in the tokenizers the template that was used, and its stop token as their eos_token."""
        stop = template.ending.stop
        self._answer = [tokenizer.convert_tokens_to_ids(stop)]
        if template.source == PLAIN_TEMPLATE:
            tokenizer.chat_template = PLAIN_TEMPLATE
        if stop != template.eos and template.allows_eos(stop):
            for each in (tokenizer, processor.tokenizer) if processor else (tokenizer,):
                each.eos_token = stop

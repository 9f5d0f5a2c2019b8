"""Which chat template a run uses and saves, and the tokens at which its result stops."""

import contextlib
import datetime
import itertools
import shlex
from typing import Any

from loadmaster.config.errors import InputError, Log, listing
from loadmaster.config.job import Job
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.config.pretrained.tokenizer import ROUGH
from loadmaster.data.encoding import Encoded
from loadmaster.data.examples import Chat, Example
from loadmaster.data.template import PLAIN_TEMPLATE, ChatTemplate, InexpressibleError, read_template, templates_by_use


class GivenTemplate:
    """Gives the tokenizer the template of --chat-template, and names the markers that it has no tokens for."""

    def __init__(self, name: str, job: Job, source: ModelSource, tokenizer: Any, today: datetime.datetime) -> None:
        if source.encoder_decoder:
            raise InputError(
                f"--chat-template {name} is for a causal model, but {source.name} is an encoder-decoder.",
                "leave it out; --source-prefix puts text before each source.",
            )
        tokenizer.chat_template = read_template(name)
        self._name, self._added, self._guessing = name, job.add_tokens or (), tokenizer.name_or_path == ROUGH
        self._templates = templates_by_use(tokenizer.chat_template, tokenizer, today)
        self._pieces: tuple[set[str], set[str]] = set(), set()  # Of conversations without tools, and with some.
        self._named: set[str] = set()
        try:
            self._ending = self._templates[0].ending
        except InexpressibleError as error:
            raise InputError(f"--chat-template {name} {error}.", "give another template.") from None

    def add(self, examples: list[Example]) -> None:
        """Notes which pieces the data has, since only their markers matter."""
        for chat in examples:
            if isinstance(chat, Chat):
                pieces = self._pieces[bool(chat.tools)]
                for turn in chat.turns:
                    pieces.add("calls" if turn.calls else turn.role)
                    if turn.reasoning:
                        pieces.add("reasoning")

    def log_markers(self, log: Log) -> None:
        """Names all that the examples so far need, unless that has been done."""
        (default, for_tools), (plain, with_tools) = self._templates, self._pieces
        found = default.markers(plain)
        with contextlib.suppress(InexpressibleError):  # The conversation itself is refused.
            found += for_tools.markers({"tools", *with_tools}) if with_tools else []
        markers = [marker for marker in dict.fromkeys(found) if marker not in self._added]
        if self._guessing or self._named.issuperset(markers):
            return
        self._named.update(markers)
        written, stop, _ = self._ending
        replaced = stop == default.eos and any(marker in written for marker in markers)
        log(
            f"{listing(markers)} of --chat-template {self._name} are not tokens of this tokenizer, so they are read "
            f"as ordinary text{f', and responses end on {stop}' if replaced else ''}. "
            f"--add-tokens {shlex.quote(','.join([*self._added, *markers]))} makes them tokens."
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

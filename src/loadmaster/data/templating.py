"""The template of --chat-template, and the markers in it that the tokenizer has no tokens for."""

import contextlib
import datetime
import shlex
from typing import Any

from loadmaster.config.errors import InputError, Log, listing
from loadmaster.config.job import Job
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.config.pretrained.tokenizer import ROUGH
from loadmaster.data.examples import Chat, Example
from loadmaster.data.template import InexpressibleError, read_template, templates_by_use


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
        self._pieces: dict[bool, set[str]] = {False: set(), True: set()}  # By whether the conversations have tools.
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
        (default, for_tools), with_tools = self._templates, self._pieces[True]
        found = default.markers(self._pieces[False])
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

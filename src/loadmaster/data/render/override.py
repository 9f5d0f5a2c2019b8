"""The template of --chat-template: reading it, and naming its markers that the tokenizer has no tokens for."""

import contextlib
import datetime
import shlex
from pathlib import Path
from typing import Any

from loadmaster.config.errors import InputError, Log, first_line, listing
from loadmaster.config.job import Job
from loadmaster.config.pretrained.hub import UnreachableError, fetch, fetch_first, locate, read_json
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.config.pretrained.tokenizer import ROUGH
from loadmaster.data.render.template import UnsupportedChatError, default_and_tool_templates
from loadmaster.data.schema.examples import Chat, Example

MAX_TEMPLATE_BYTES = 2**20
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


class TemplateOverride:
    """Gives the tokenizer the template of --chat-template, and names the markers that it has no tokens for."""

    def __init__(self, name: str, job: Job, source: ModelSource, tokenizer: Any, today: datetime.datetime) -> None:
        if source.encoder_decoder:
            raise InputError(
                f"--chat-template {name} is for a causal model, but {source.name} is an encoder-decoder.",
                "leave it out; --source-prefix puts text before each source.",
            )
        tokenizer.chat_template = read_template(name)
        self._name, self._added, self._rough_tokenizer = name, job.add_tokens or (), tokenizer.name_or_path == ROUGH
        self._templates = default_and_tool_templates(tokenizer.chat_template, tokenizer, today)
        self._pieces: dict[bool, set[str]] = {False: set(), True: set()}  # By whether the conversations have tools.
        self._named: set[str] = set()
        try:
            self._ending = self._templates[0].ending
        except UnsupportedChatError as error:
            raise InputError(f"--chat-template {name} {error}.", "give another template.") from None

    def add(self, examples: list[Example]) -> None:
        """Note which pieces the data has, since only their markers matter."""
        for chat in examples:
            if isinstance(chat, Chat):
                pieces = self._pieces[bool(chat.tools)]
                for turn in chat.turns:
                    pieces.add("calls" if turn.calls else turn.role)
                    if turn.reasoning:
                        pieces.add("reasoning")

    def log_markers(self, log: Log) -> None:
        """Name all that the examples so far need, unless that has been done."""
        (default, for_tools), with_tools = self._templates, self._pieces[True]
        found = default.markers(self._pieces[False])
        with contextlib.suppress(UnsupportedChatError):  # The conversation itself is refused.
            found += for_tools.markers({"tools", *with_tools}) if with_tools else []
        markers = [marker for marker in dict.fromkeys(found) if marker not in self._added]
        if self._rough_tokenizer or self._named.issuperset(markers):
            return
        self._named.update(markers)
        written, stop, _ = self._ending
        replaced = stop == default.eos and any(marker in written for marker in markers)
        log(
            f"{listing(markers)} of --chat-template {self._name} are not tokens of this tokenizer, so they are read "
            f"as ordinary text{f', and responses end on {stop}' if replaced else ''}. "
            f"--add-tokens {shlex.quote(','.join([*self._added, *markers]))} makes them tokens."
        )


def read_template(name: str) -> str | dict[str, str]:
    """Read the template in a file, or that of a model. A model may have several, by name."""
    fix = "give a Jinja file, or the folder or hub id of a model that has a chat template."
    template: Any
    if (path := Path(name).expanduser()).is_file():
        template = _template_in(path)
    elif name.endswith((".jinja", ".jinja2", ".j2", ".json", ".txt")):
        raise InputError(f"--chat-template {name} does not exist.", fix)
    else:
        template = _template_in(fetch_first(locate(name), _TEMPLATE_FILES))
        with contextlib.suppress(UnreachableError):
            if for_tools := _template_in(fetch(locate(name), "additional_chat_templates/tool_use.jinja")):
                template = {"default": template, "tool_use": for_tools}
    if isinstance(template, list) and all(isinstance(each, dict) for each in template):
        template = {each.get("name"): each.get("template") for each in template}
    default = template.get("default") if isinstance(template, dict) else template
    if not (isinstance(default, str) and "messages" in default):
        raise InputError(f"--chat-template {name} holds no chat template: found nothing that reads `messages`.", fix)
    return template


def _template_in(path: Path | None) -> Any:
    if path is None:
        return None
    if path.suffix == ".json":
        return read_json(path).get("chat_template")
    if (size := path.stat().st_size) > MAX_TEMPLATE_BYTES:
        raise InputError(
            f"the chat template {path} has {size:,} bytes; the limit is {MAX_TEMPLATE_BYTES:,}.", "give a Jinja file."
        )
    try:
        return path.read_text(encoding="utf-8-sig")
    except (UnicodeError, OSError) as error:
        raise InputError(f"the chat template {path} cannot be read: {first_line(error)}", "save it as UTF-8.") from None

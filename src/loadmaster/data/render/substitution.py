"""Rendering a single exchange by putting its texts into an earlier rendering, which is far faster than Jinja.

That is exact for texts which the template only copies. Its source says which strings it looks for, and a text that
holds one is left to Jinja. So is every text, if trials show that the template cuts, escapes or measures them.
"""

import functools
import re
import string
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jinja2 import nodes

from loadmaster.data.render.template import ChatTemplate, UnsupportedChatError, assigned_names, sentinel
from loadmaster.data.schema.examples import Turn

Rendered = tuple[tuple[str, str, str], tuple[str, ...]]  # A context, target and stop token, and what was changed.

_ROLES = (("user", "assistant"), ("system", "user", "assistant"))
_MAX_CHARACTERS = 8000
_MAX_EDGE_CHARACTERS = 2
_MAX_KEPT_FORMS = 256
_AWKWARD = string.printable + "  \n\n\n\r\n é ß İ 中 🙂 \u00a0\u2028 {{ }} {% %} &amp; \\n <b> %s"
_STRIPS = {"strip", "lstrip", "rstrip", "trim"}
_CUTS = {"first", "last", "truncate"}
_ONLY_WRITE = {"raise_exception", "strftime_now", "namespace", "default", "d", "join", "tojson", "get"}


class _FormatStrings(NamedTuple):
    context: str  # For `str.format`, as is the target.
    target: str
    stop: str
    changes: tuple[str, ...]

    def fill(self, texts: list[str]) -> Rendered:
        return (self.context.format(*texts), self.target.format(*texts), self.stop), self.changes


class Substitution:
    def __init__(self, template: ChatTemplate, render: Callable[[list[Turn]], Rendered]) -> None:
        self._template, self._render = template, render
        self._form = functools.lru_cache(_MAX_KEPT_FORMS)(self._make_form)

    def render(self, turns: list[Turn]) -> Rendered | None:
        """Render an exchange, or return None if it takes Jinja to be sure."""
        if len(turns) > 3 or turns[-2].trained:
            return None
        (sought, compared), texts, key = self._searched_strings, [], []
        for turn in turns:
            text = turn.text
            core = text.strip()
            if turn.reasoning or turn.inline or turn.calls or turn.extra or not 0 < len(core) <= _MAX_CHARACTERS:
                return None
            if sought(core) or core.lower() in compared:
                return None
            before, _, after = text.partition(core) if len(core) < len(text) else ("", "", "")
            texts.append(core)
            key.append((turn.role, before, after))
        form = self._form(tuple(key))
        return form and form.fill(texts)

    def _make_form(self, key: tuple[tuple[str, str, str], ...]) -> _FormatStrings | None:
        """Make the format strings. `key` has each turn's role and the white space around its text."""

        def rendered(texts: list[str]) -> Rendered:
            turns = zip(key, texts, strict=True)
            return self._render([Turn(role, a + text + b, role == "assistant") for (role, a, b), text in turns])

        def as_format(text: str) -> str:
            return re.sub(sentinel(r"(\d)"), r"{\1}", text.replace("{", "{{").replace("}", "}}"))

        roles, *edges = zip(*key, strict=True)
        if roles not in _ROLES or max(len(each) for side in edges for each in side) > _MAX_EDGE_CHARACTERS:
            return None
        awkward = _AWKWARD
        while found := self._searched_strings[0](awkward):
            awkward = awkward[: found.start()] + awkward[found.start() + max(len(found[0]), 1) :]
        long = f"Z{awkward}z" * (_MAX_CHARACTERS // (len(awkward) + 2) + 1)
        trials = [[text] * len(key) for text in ("7", "x.", "X?", long)]
        trials += [[long if at == number else "y" for at in range(len(key))] for number in range(len(key))]
        try:
            (context, target, stop), changes = rendered([sentinel(number) for number in range(len(key))])
            form = _FormatStrings(as_format(context), as_format(target), stop, changes)
            return form if all(form.fill(texts) == rendered(texts) for texts in trials) else None
        except UnsupportedChatError:
            return None

    @functools.cached_property
    def _searched_strings(self) -> tuple[Callable[[str], re.Match[str] | None], set[str]]:
        """A search for what the template tests for, splits at or replaces; and the texts that it compares with."""
        template = self._template
        tree = template.compiled.environment.parse(template.source)
        assigned: dict[str, list[nodes.Node]] = {}
        for node in tree.find_all((nodes.Assign, nodes.For, nodes.Keyword)):
            if isinstance(node, nodes.Keyword):
                assigned.setdefault(node.key, []).append(node.value)
            elif isinstance(node, nodes.Assign | nodes.For):
                for name in assigned_names(node.target):
                    assigned.setdefault(name, []).append(node.node if isinstance(node, nodes.Assign) else node.iter)

        def constants(node: nodes.Node, followed: set[str]) -> Iterator[str]:
            if isinstance(node, nodes.Const) and isinstance(node.value, str):
                yield node.value
            elif isinstance(node, nodes.Name | nodes.Getattr):
                name = node.name if isinstance(node, nodes.Name) else node.attr
                if isinstance(variable := template.variables.get(name), str):
                    yield variable
                if name not in followed:
                    followed.add(name)
                    yield from (found for each in assigned.get(name, ()) for found in constants(each, followed))
            elif isinstance(node, nodes.Getitem):
                yield from constants(node.node, followed)
            else:
                yield from (found for each in node.iter_child_nodes() for found in constants(each, followed))

        def is_excerpt(node: nodes.Node, followed: set[str]) -> bool:
            """Say whether it may be a part of a text, as `content[:5]` is."""
            if isinstance(node, nodes.Getitem):
                return not (isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str))
            if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
                return is_excerpt(node.node.node, followed)
            if isinstance(node, nodes.Name | nodes.Getattr):
                name = node.name if isinstance(node, nodes.Name) else node.attr
                return name not in followed and any(is_excerpt(e, followed | {name}) for e in assigned.get(name, ()))
            cuts = isinstance(node, nodes.Filter) and node.name in _CUTS
            return cuts or any(is_excerpt(each, followed) for each in node.iter_child_nodes())

        inside = {template.ending.stop, template.eos or ""}
        whole: set[str] = set()
        for node in tree.find_all((nodes.Compare, nodes.Call, nodes.Filter, nodes.Test)):
            if isinstance(node, nodes.Compare):
                whole.update(constants(node, set()))
                if searches := any(each.op in {"in", "notin"} for each in node.ops):
                    inside.update(constants(node.expr, set()))
                if is_excerpt(node.expr if searches else node, set()):
                    inside.update(constants(node, set()))
                    if searches and isinstance(among := node.ops[0].expr, nodes.Const):
                        inside.update(str(among.value))  # Each of its characters.
            elif isinstance(node, nodes.Call | nodes.Filter | nodes.Test):
                called = node.node if isinstance(node, nodes.Call) else node
                name = getattr(called, "attr", getattr(called, "name", ""))
                found = {each for argument in node.args for each in constants(argument, set())}
                if name in _STRIPS:
                    inside.update(*(each.strip() for each in found))
                elif name.endswith("attr"):
                    whole.update(found)
                elif name not in _ONLY_WRITE:
                    inside.update(found)
        changes_case = re.search(r"[.|]\s*(lower|upper|casefold)\b", template.source)
        pattern = re.compile("|".join(map(re.escape, sorted(inside - {""}))), re.IGNORECASE if changes_case else 0)
        return pattern.search, {each.strip().lower() for each in whole}

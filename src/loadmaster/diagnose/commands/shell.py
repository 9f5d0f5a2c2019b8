"""Following a shell script to the commands that start training."""

import contextlib
import fnmatch
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from loadmaster.diagnose.commands.command import Command
from loadmaster.diagnose.commands.expansion import Scope, source, value_of, words_of
from loadmaster.diagnose.commands.launchers import identify_launcher
from loadmaster.diagnose.commands.scheduler import Allocation, directives, inherited, slurm_flags
from loadmaster.diagnose.commands.words import is_known, shown, unknown, whole_number
from loadmaster.diagnose.files import Unreadable, read_text

MAX_STATEMENTS = 50_000
_MAX_DEPTH = 12  # Of scripts and functions within each other.
_MAX_ROUNDS = 16  # Of a loop.
_SHELLS = {"bash", "sh", "zsh", "dash"}
_WRAPPERS = {
    *("env", "exec", "nohup", "time", "timeout", "nice", "setsid", "stdbuf", "unbuffer", "taskset", "numactl", "sudo"),
    *("uv", "poetry", "pdm", "pixi", "pipenv", "conda", "mamba", "micromamba", "singularity", "apptainer", "nsys"),
}
# What comes along when a command is copied: a prompt, a notebook's escape or magic, or Markdown's fence.
_PASTED = re.compile(
    r"^\s*+(?:(?:\([\w./-]{1,80}\) )?(?:\[?[\w.-]{1,40}@[\w.-]{1,80}[: ][^$#\s]{0,200} ?[$#%]|\$) "
    r"|!(?=\w)|(?:```\w*|%%(?:ba)?sh)\s*$)"
)
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    spelling: getattr(operator, name)
    for name, sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()
    for spelling in (f"-{name}", sign)
}


@dataclass(frozen=True)
class _Frame:
    file: str | None = None
    line: int | None = None  # Fixed within `bash -c`, whose text has no lines of its own.
    job: Allocation | None = None
    step: Allocation | None = None
    prefixed: frozenset[str] = frozenset()
    background: bool = False
    depth: int = 0


@dataclass
class ParsedShell:
    commands: list[Command] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # What could not be followed.
    garbled: bool = False  # Words may be missing, so no command should be offered in place of the user's.


def read_shell(
    text: str, environment: Mapping[str, str], folder: Path, gpus: int | None, file: str | None
) -> ParsedShell:
    scope = Scope({name: [value] for name, value in environment.items()}, set(environment), folder, gpus)
    scope.arguments = [file or "bash"]
    shell = _Shell()
    try:
        shell.script(text, scope, _Frame(file=file, job=inherited(environment)))
    except RecursionError:
        shell.parsed.unchecked.append("The script is too long or too deeply nested to follow to its end.")
    return shell.parsed


def _joined(text: str) -> str:
    """Join continued lines, also when pasted onto one line. Blank lines keep the numbers of later ones."""
    lines: list[str] = []
    pending: list[str] = []
    for line in re.split(r"\r\n?|\n", text.removeprefix("\ufeff").replace("\xa0", " ")):
        line = line if pending else _PASTED.sub("", line)
        line = re.sub(r"^%env (?=\w+=)", "export ", line)
        line = re.sub(r"(?<![<\w])<\w[\w ./-]{0,60}(?<! )>", lambda part: unknown(part[0]), line)  # A placeholder.
        line = line.replace("\\ ", " ") if re.search(r"\S\\ +--", line) else line
        line = re.sub(r"(?<=\s)\\[ \t]+(?=\S)|\\[ \t]+(?=--)", " ", line).rstrip()
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            pending.append(line[:-1])
        else:
            lines += ["".join([*pending, line]), *[""] * len(pending)]
            pending = []
    return "\n".join([*lines, "".join(pending), ""])


class _Shell:
    def __init__(self) -> None:
        self.parsed = ParsedShell()
        self._parser = Parser(Language(tree_sitter_bash.language()))
        self._functions: dict[str, Node] = {}
        self._running: list[Command] = []
        self._statements = 0

    def script(self, text: str, scope: Scope, frame: _Frame) -> None:
        if frame.depth > _MAX_DEPTH:
            raise RecursionError
        if frame.depth == 0 and (job := directives(text.removeprefix("\ufeff"))):
            frame = self._submitted(job, scope, frame)
        tree = self._parser.parse(_joined(text).encode(errors="replace")).root_node
        if tree.has_error:
            self.parsed.garbled = True
            self.parsed.unchecked.append(f"Part of {frame.file or 'the command'} could not be read as shell syntax.")
        self._run(tree, scope, replace(frame, depth=frame.depth + 1))

    def _submitted(self, job: Allocation, scope: Scope, frame: _Frame) -> _Frame:
        scope.values.pop("CUDA_VISIBLE_DEVICES", None)  # Slurm sets its own.
        for name, value in job.variables().items():
            scope.values[name] = [value]
            scope.exported.add(name)
        scope.values["SLURM_SUBMIT_DIR"] = [str(scope.folder)]
        scope.folder /= job.options.get("chdir", "")
        return replace(frame, job=job)

    def _run(self, node: Node, scope: Scope, frame: _Frame) -> None:
        self._statements += 1
        if self._statements > MAX_STATEMENTS:
            raise RecursionError
        match node.type:
            case "command" | "redirected_statement":
                self._command(node, scope, frame)
            case "variable_assignment":
                _assign(node, scope)
            case "declaration_command":
                exports = source(node).startswith("export") or "-x" in map(source, node.named_children)
                for child in node.named_children:
                    name = _assign(child, scope) if child.type == "variable_assignment" else source(child)
                    scope.exported |= {name} if exports else set()
            case "unset_command":
                for child in node.named_children:
                    scope.values.pop(source(child), None)
                    scope.assigned.add(source(child))
            case "function_definition":
                self._functions[source(node.named_children[0])] = node.named_children[-1]
            case "subshell":
                self._each(node.named_children, scope.copy(), frame)
            case "if_statement":
                self._either(list(_branches(node, scope)), scope, frame)
            case "case_statement":
                self._either(list(_cases(node, scope)), scope, frame)
            case "list" if (holds := _holds(node.children[0], scope)) is not None:
                runs_on = holds if node.children[1].type == "&&" else not holds
                self._each(node.named_children[1:] if runs_on else [], scope, frame)
            case "for_statement":
                name = source(node.named_children[0])
                values = [word for each in node.children_by_field_name("value") for word in words_of(each, scope)]
                for value in values[:_MAX_ROUNDS] or [unknown(f"${name}")]:
                    scope.set(name, value)
                    self._run(node.named_children[-1], scope, frame)
            case "test_command" | "comment":
                pass
            case _:
                self._each(node.named_children, scope, frame)

    def _each(self, nodes: list[Node], scope: Scope, frame: _Frame) -> None:
        for node in nodes:
            background = node.next_sibling is not None and node.next_sibling.type == "&"
            self._run(node, scope, replace(frame, background=True) if background else frame)
            if node.type == "command" and source(node).split()[:1] in (["exit"], ["return"]):
                break

    def _either(self, branches: list[list[Node]], scope: Scope, frame: _Frame) -> None:
        """Follow branches of which any may run. A variable on which they differ is unknown afterwards."""
        outcomes, before, after = [scope.copy() for _ in branches], self._running, []
        for branch, outcome in zip(branches, outcomes, strict=True):
            self._running = list(before)
            self._each(branch, outcome, frame)
            after = self._running
        self._running = after
        for name in set().union(*(outcome.assigned for outcome in outcomes)):
            first, *others = (outcome.values.get(name) for outcome in outcomes)
            if any(other != first for other in others):
                scope.values[name] = [unknown(f"${name}")]
            elif first is None:
                scope.values.pop(name, None)
            else:
                scope.values[name] = first
            scope.assigned.add(name)
        scope.exported = set().union(*(outcome.exported for outcome in outcomes))
        scope.folder = outcomes[0].folder

    def _command(self, node: Node, scope: Scope, frame: _Frame) -> None:
        redirects = node.children_by_field_name("redirect")
        body = node.child_by_field_name("body") or node
        if body.type != "command":
            self._each([body] if body is not node else [], scope, frame)
            return
        # The grammar takes arguments after a redirection for more of its destinations.
        parts = [*body.children_by_field_name("name"), *body.children_by_field_name("argument")]
        parts += [part for redirect in redirects for part in redirect.children_by_field_name("destination")[1:]]
        words = [word for part in parts for word in words_of(part, scope)]
        prefixes = [child for child in body.named_children if child.type == "variable_assignment"]
        own = scope.copy() if prefixes else scope
        names = {_assign(prefix, own) for prefix in prefixes}
        own.exported |= names
        frame = replace(frame, prefixed=frame.prefixed | names)
        if words[:1] == ["read"]:
            _read(words[1:], [*redirects, *body.named_children], own, scope)
        documents = [part for redirect in redirects for part in redirect.children if part.type == "heredoc_body"]
        if documents and words and Path(words[-1]).name in {*_SHELLS, "sbatch"}:
            words += ["--wrap" if words[-1] == "sbatch" else "-c", value_of(documents[0], scope)]
        self._start(words, [], own, replace(frame, line=frame.line or body.start_point.row + 1))

    def _start(self, words: list[str], wrappers: list[str], scope: Scope, frame: _Frame) -> None:
        name = Path(words[0]).name if words else ""
        if name in self._functions:
            if frame.depth > _MAX_DEPTH:
                raise RecursionError
            outer, scope.arguments = scope.arguments, [scope.arguments[0], *words[1:]]
            self._run(self._functions[name], scope, replace(frame, line=None, depth=frame.depth + 1))
            scope.arguments = outer
        elif identify_launcher(words):
            self._record(words, wrappers, scope, frame)
        elif name in {"srun", "sbatch", "salloc"}:
            self._slurm(words, wrappers, scope.copy(), frame)
        elif name in _WRAPPERS:
            self._unwrap(words, wrappers, scope.copy(), frame)
        elif name in _SHELLS or name.endswith((".sh", ".slurm", ".sbatch")):
            self._subshell(words[1:] if name in _SHELLS else words, scope, frame)
        elif words and words[0] in {"source", "."} and len(words) > 1:
            if not re.search(r"activate|conda|bashrc|profile|modules?\b", words[1]):  # They choose no GPUs.
                self._file(words[1], scope, frame)
        elif name == "eval":
            self.script(" ".join(words[1:]), scope, frame)
        elif name in {"cd", "pushd"} and len(words) > 1 and is_known(words[-1]):
            scope.folder /= words[-1]
        elif name == "wait":
            self._running = []
        elif words[:2] == ["set", "-a"]:
            scope.exported |= {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NCCL_P2P_DISABLE"}
        elif name not in {"echo", "printf", "pip", "which"} and not is_known(name) and len(words) > 1:
            self.parsed.unchecked.append(f"The program {shown(words[0])} is not known before the script runs.")

    def _record(self, words: list[str], wrappers: list[str], scope: Scope, frame: _Frame) -> None:
        command = Command(
            words=words,
            environment=scope.environment(),
            folder=scope.folder,
            assigned=frozenset(scope.assigned),
            prefixed=frame.prefixed,
            unexported=frozenset((scope.assigned & set(scope.values)) - scope.exported),
            wrappers=wrappers,
            job=frame.job,
            step=frame.step,
            beside=tuple(self._running[-_MAX_ROUNDS:]),
            file=frame.file,
            line=frame.line if frame.file else None,
        )
        self.parsed.commands.append(command)
        self._running += [replace(command, beside=())] if frame.background else []

    def _slurm(self, words: list[str], wrappers: list[str], scope: Scope, frame: _Frame) -> None:
        flags = slurm_flags(words, 1)
        rest = words[flags.end :]
        if Path(words[0]).name == "sbatch":
            text = flags.get("wrap")
            with contextlib.suppress(Unreadable):  # It is reported when it is followed.
                text = text or (read_text(scope.folder / rest[0]) if rest else "")
            frame = self._submitted((directives(text) or Allocation()).with_flags(flags), scope, frame)
            self._subshell(rest or ["-c", text], scope, replace(frame, background=False))
            return
        while len(rest) > 1 and not is_known(rest[0]):  # More flags, as in `srun $SRUN_ARGS torchrun`.
            more = slurm_flags(words, flags.end + 1)
            flags = replace(more, given=flags.given | more.given)
            rest = words[flags.end :]
        asked = (frame.job or Allocation()).with_flags(flags)
        if frame.job is None:
            frame = self._submitted(asked, scope, frame)
        step = asked if Path(words[0]).name == "srun" else None
        self._start(rest, [*wrappers, *words[: flags.end]], scope, replace(frame, step=step))

    def _unwrap(self, words: list[str], wrappers: list[str], scope: Scope, frame: _Frame) -> None:
        if {"install", "add", "create", "activate", "pip", "remove", "sync"} & set(words[1:2]):
            return
        kept = words[:1]
        for at, word in enumerate(words[1:], 1):
            if found := re.fullmatch(r"([A-Z_][A-Z_\d]*)=(.*)", word, re.DOTALL):
                scope.set(found[1], found[2], export=True)
                frame = replace(frame, prefixed=frame.prefixed | {found[1]})
            elif words[at - 1] == "-u" and words[0] == "env":
                scope.values.pop(word, None)
                kept.append(word)
            elif identify_launcher(words[at:]) or Path(word).name in {"srun", *_SHELLS} or word.endswith(".sh"):
                self._start(words[at:], wrappers if kept == ["env"] else wrappers + kept, scope, frame)
                return
            else:
                kept.append(word)

    def _subshell(self, words: list[str], scope: Scope, frame: _Frame) -> None:
        inner = scope.copy()
        inner.values = {name: values for name, values in scope.values.items() if name in scope.exported}
        inner.arguments = [word for word in words if not word.startswith("-")][:1]
        for at, word in enumerate(words):
            if re.fullmatch(r"-[a-z]*c", word) and words[at + 1 :]:
                self.script(words[at + 1], inner, frame)
                return
            if not word.startswith("-"):
                inner.arguments = words[at:]
                self._file(word, inner, frame)
                return

    def _file(self, name: str, scope: Scope, frame: _Frame) -> None:
        try:
            text = read_text(scope.folder / name)
        except Unreadable as reason:
            self.parsed.unchecked.append(f"The script {shown(name)} {reason}.")
            return
        if frame.job is None and (job := directives(text)):
            frame = self._submitted(job, scope, frame)
        self.script(text, scope, replace(frame, file=name, line=None))


def _assign(node: Node, scope: Scope) -> str:
    name, value = source(node.children[0]), node.child_by_field_name("value")
    before = scope.values.get(name, []) if node.children[1].type == "+=" else []
    if value is not None and value.type == "array":
        items = [item for item in value.named_children if item.type != "comment"]
        scope.values[name] = [*before, *(word for item in items for word in words_of(item, scope))][:4096]
        scope.assigned.add(name)
    else:
        scope.set(name, "".join(before[:1]) + value_of(value, scope))
    return name


def _read(words: list[str], parts: list[Node], own: Scope, scope: Scope) -> None:
    """Follow `IFS=, read -ra GPUs <<< "$LIST"`, by which scripts count their GPUs. What else is read is unknown."""
    given = [value_of(part.named_children[-1], own) for part in parts if part.type == "herestring_redirect"]
    for name in (word for word in words if word.isidentifier()):
        scope.set(name, unknown(f"${name}"))
        if given and is_known(given[0]) and any(re.fullmatch(r"-\w*a", word) for word in words):
            scope.values[name] = given[0].split(own.values.get("IFS", [""])[0] or None)


def _branches(node: Node, scope: Scope) -> Iterator[list[Node]]:
    """Yield the branches of an `if` that may run. An empty one stands for none running."""
    clauses = [child for child in node.named_children if child.type.endswith("_clause")]
    for clause in [node, *clauses]:
        body = [child for child in clause.named_children if child not in clauses]
        holds = True if clause.type == "else_clause" or not body else _holds(body[0], scope)
        if holds is not False:
            yield body
        if holds:
            return
    yield []


def _cases(node: Node, scope: Scope) -> Iterator[list[Node]]:
    """Yield the branches of a `case` that may run."""
    subject = value_of(node.child_by_field_name("value"), scope)
    for item in (child for child in node.named_children if child.type == "case_item"):
        patterns = [value_of(each, scope) for each in item.children_by_field_name("value")]
        if not all(map(is_known, [subject, *patterns])):
            yield item.named_children
        elif any(fnmatch.fnmatchcase(subject, pattern) for pattern in patterns):
            yield item.named_children
            return
    yield []


def _holds(test: Node, scope: Scope) -> bool | None:
    if source(test) in {"true", "false"}:
        return source(test) == "true"
    if found := re.fullmatch(r"\(\( *\$?(\w+) *([<>]=?|[=!]=) *\$?(\w+) *\)\)", source(test)):
        left, right = (whole_number("".join(scope.values.get(side, [side]))) for side in (found[1], found[3]))
        return None if left is None or right is None else _COMPARISONS[found[2]](left, right)
    if test.type != "test_command" or test.named_child_count != 1:
        return None
    parts = test.named_children[0].children
    values = [value_of(part, scope) for part in parts]
    if len(parts) == 2 and values[0] in {"-z", "-n"}:
        if is_known(values[1]):
            return bool(values[1]) == (values[0] == "-n")
        name = re.fullmatch(r'"?\$\{?(?!SLURM_)(\w+)\}?"?', source(parts[1]))
        if name and name[1] not in scope.values:
            return values[0] == "-z"
    if len(parts) != 3 or not all(map(is_known, values)) or "*" in values[2]:
        return None
    left, right = whole_number(values[0]), whole_number(values[2])
    if values[1] in _COMPARISONS and values[1].startswith("-") and left is not None and right is not None:
        return _COMPARISONS[values[1]](left, right)
    return {"=": values[0] == values[2], "==": values[0] == values[2], "!=": values[0] != values[2]}.get(values[1])

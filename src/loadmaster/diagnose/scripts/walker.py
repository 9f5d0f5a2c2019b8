"""The calls that a script makes, in their order, with every argument that can be known without running it."""

import ast
import contextlib
import warnings
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from loadmaster.diagnose.files import Unreadable
from loadmaster.diagnose.scripts.library import SETS_VARIABLE, Library
from loadmaster.diagnose.scripts.values import (
    UNKNOWN,
    Arguments,
    Instance,
    Name,
    Rank,
    Runtime,
    ScriptCall,
    compared,
    joined,
    truth,
)

_MAX_STEPS = 100_000
_GLOBALS = "<global>"  # In a function's scope, the names that it declares so.
_ENVIRON = Name("os.environ")
Scope = ChainMap[str, Any]


@dataclass(frozen=True, eq=False)
class _Defined:
    """A function or a class of the script's own."""

    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    scope: Scope
    attributes: dict[str, Any] = field(default_factory=dict)  # A class's.


def calls_of(text: str, runtime: Runtime) -> list[ScriptCall]:
    """List the calls that a script makes. An import is a call of `import`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
        return _Walker(text, runtime).walk(tree)
    except SyntaxError as error:
        raise Unreadable(f"is not valid Python at line {error.lineno}") from None
    except (ValueError, RecursionError, MemoryError):
        raise Unreadable("is too long or too deeply nested to follow") from None


class _Walker:
    def __init__(self, text: str, runtime: Runtime) -> None:
        self._lines = text.split("\n")
        self._library = Library(runtime)
        self._calls: list[ScriptCall] = []
        self._certain = True
        self._entered: list[_Defined] = []
        self._active: list[_Defined] = []
        self._unbound: list[_Defined] = []  # The methods of the classes that were instantiated.
        self._returned: list[Any] = []
        self._steps = 0

    def walk(self, tree: ast.Module) -> list[ScriptCall]:
        scope: Scope = ChainMap({"__name__": "__main__"})
        self._block(tree.body, scope)
        # Something else must call it: a decorator, or whatever imports the script.
        for defined in [each for each in scope.values() if isinstance(each, _Defined) and each not in self._entered]:
            if not isinstance(defined.node, ast.ClassDef) and (
                defined.node.name in {"main", "train"} or defined.node.decorator_list
            ):
                with self._maybe(bool(self._entered)):
                    self._enter(defined, None)
        for method in self._unbound:  # A library may call them.
            if not any(each.node is method.node for each in self._entered):
                with self._maybe():
                    self._enter(method, None)
        return self._calls

    @contextlib.contextmanager
    def _maybe(self, doubtful: bool = True) -> Iterator[None]:
        before, self._certain = self._certain, self._certain and not doubtful
        yield
        self._certain = before

    def _block(self, body: list[ast.stmt], scope: Scope) -> bool:
        """Say whether it surely leaves its function."""
        return any(self._statement(statement, scope) for statement in body)

    def _statement(self, node: ast.stmt, scope: Scope) -> bool:
        match node:
            case ast.Import(names):
                for alias in names:
                    root = alias.name.partition(".")[0]
                    scope[alias.asname or root] = Name(alias.name if alias.asname else root)
                    self._record("import", [alias.name], {}, node)
            case ast.ImportFrom(module, names):
                scope.update({alias.asname or alias.name: Name(f"{module}.{alias.name}") for alias in names})
                self._record("import", [module or ""], {}, node)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                fields = self._fields(node, scope) if isinstance(node, ast.ClassDef) else {}
                scope[node.name] = _Defined(node, scope, fields)
            case ast.Assign(targets, value):
                result = self._value(value, scope)
                for target in targets:
                    self._assign(target, result, scope)
            case ast.AnnAssign(target, _, value) if value:
                self._assign(target, self._value(value, scope), scope)
            case ast.AugAssign(target, _, value):
                self._value(value, scope)
                self._assign(target, UNKNOWN, scope)
            case ast.If(test, body, otherwise):
                holds = truth(self._value(test, scope))
                return (
                    self._either([body, otherwise], scope)
                    if holds is None
                    else self._block(body if holds else otherwise, scope)
                )
            case ast.For(target, source, body) | ast.AsyncFor(target, source, body):
                self._value(source, scope)
                self._assign(target, UNKNOWN, scope)
                self._block(body, scope)
            case ast.While(_, body):
                self._block(body, scope)
            case ast.With(items, body):
                for item in items:
                    result = self._value(item.context_expr, scope)
                    if item.optional_vars:
                        self._assign(item.optional_vars, result, scope)
                return self._block(body, scope)
            case ast.Try(body, _, otherwise, final):
                return self._block([*body, *otherwise, *final], scope)
            case ast.Match(_, cases):
                self._either([*(case.body for case in cases), []], scope)
            case ast.Return(value):
                self._returned.append(self._value(value, scope) if value else None)
                return True
            case ast.Global(names):
                scope[_GLOBALS] = (*scope.maps[0].get(_GLOBALS, ()), *names)
            case ast.Delete([ast.Subscript(owner, index)]):
                self._remove(self._value(owner, scope), self._value(index, scope))
            case ast.Raise():
                return True
            case ast.Expr(value):
                self._value(value, scope)
        return False

    def _either(self, bodies: list[list[ast.stmt]], scope: Scope) -> bool:
        """Follow branches of which any may run. A name on which they differ is unknown afterwards."""
        before, outcomes, returns = dict(scope.maps[0]), [], len(self._returned)
        for body in bodies:
            with self._maybe():
                if not self._block(body, scope):
                    outcomes.append(dict(scope.maps[0]))
            scope.maps[0].clear()
            scope.maps[0].update(before)
        for name in {name for outcome in outcomes for name in outcome}:
            first, *others = (outcome[name] for outcome in outcomes if name in outcome)
            scope[name] = first if all(other is first or other == first for other in others) else UNKNOWN
        self._certain &= len(self._returned) == returns  # What follows an early return may not run.
        return not outcomes

    def _fields(self, node: ast.ClassDef, scope: Scope) -> dict[str, Any]:
        fields = {}
        for statement in node.body:
            match statement:
                case ast.AnnAssign(ast.Name(name), _, source) | ast.Assign([ast.Name(name)], source) if source:
                    value = self._value(source, scope)
                    fields[name] = value.keywords.get("default", UNKNOWN) if isinstance(value, ScriptCall) else value
        if node.decorator_list:  # A dataclass's fields are flags, to HfArgumentParser.
            self._library.defaults |= fields
        return fields

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name) if name in scope.maps[0].get(_GLOBALS, ()):
                scope.maps[-1][name] = value if self._certain else UNKNOWN
            case ast.Name(name):
                scope[name] = value
            case ast.Tuple(items) | ast.List(items):
                fits = isinstance(value, list | tuple) and len(value) == len(items)
                for place, item in enumerate(items):
                    self._assign(
                        item, value[place] if fits else value if isinstance(value, Arguments) else UNKNOWN, scope
                    )
            case ast.Attribute(owner, name):
                if isinstance(holder := self._value(owner, scope), Arguments | Instance):
                    holder.assigned[name] = value if self._certain else UNKNOWN
                elif isinstance(holder, _Defined):
                    holder.attributes[name] = value if self._certain else UNKNOWN
                self._record("setattr", [], {name: value}, target)
            case ast.Subscript(owner, index):
                self._store(self._value(owner, scope), self._value(index, scope), value, target)

    def _store(self, holder: Any, name: Any, value: Any, node: ast.expr) -> None:
        if holder == _ENVIRON:
            self._record(SETS_VARIABLE, [name, value], {}, node)
        elif isinstance(holder, dict) and isinstance(name, str):
            holder[name] = value if self._certain else UNKNOWN

    def _remove(self, holder: Any, name: Any) -> Any:
        held = self._library.environment if holder == _ENVIRON else holder
        return held.pop(name, UNKNOWN) if isinstance(held, dict) and isinstance(name, str) else UNKNOWN

    def _record(
        self,
        name: str,
        arguments: list[Any],
        keywords: dict[str, Any],
        node: ast.expr | ast.stmt,
        open_ended: bool = False,
    ) -> Any:
        call = ScriptCall(
            name, arguments, keywords, node.lineno, self._lines[node.lineno - 1].strip(), self._certain, open_ended
        )
        result = self._library.result(call, self._calls)
        self._calls.append(call)
        return result

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise RecursionError
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return scope.get(name, Name(name))
            case ast.Attribute(owner, name):
                holder = self._value(owner, scope)
                if isinstance(holder, _Defined) and name in holder.attributes:
                    return holder.attributes[name]
                return self._library.attribute(holder, name)
            case ast.List(items) | ast.Tuple(items):
                return tuple(self._value(item, scope) for item in items)
            case ast.Dict(names, values):
                return self._mapping([name and self._value(name, scope) for name in names], values, scope)
            case ast.Subscript(owner, index):
                return self._item(self._value(owner, scope), self._value(index, scope))
            case ast.Call():
                return self._call(node, scope)
            case ast.IfExp(test, body, otherwise):
                if (holds := truth(self._value(test, scope))) is not None:
                    return self._value(body if holds else otherwise, scope)
                with self._maybe():
                    options = self._value(body, scope), self._value(otherwise, scope)
                return options[0] if options[0] == options[1] else UNKNOWN
            case ast.BoolOp(operation, operands):
                return self._logic(isinstance(operation, ast.Or), operands, scope)
            case ast.UnaryOp(ast.Not(), operand):
                return UNKNOWN if (holds := truth(self._value(operand, scope))) is None else not holds
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return -number
            case ast.Compare(left, [operation], [right]):
                first, second = self._value(left, scope), self._value(right, scope)
                return compared(first, operation, tuple(self._library.environment) if second == _ENVIRON else second)
            case ast.JoinedStr(parts):
                expressions = (part.value if isinstance(part, ast.FormattedValue) else part for part in parts)
                return joined([self._value(each, scope) for each in expressions])
            case ast.BinOp(left, ast.Add(), right):
                sides = [self._value(left, scope), self._value(right, scope)]
                return joined(sides) if isinstance(sides[0], str) else UNKNOWN
            case ast.BinOp(left, ast.Mod(), right):  # A rank modulo the number of GPUs.
                sides = [self._value(left, scope), self._value(right, scope)]
                return sides[0] if isinstance(sides[0], Rank) else UNKNOWN
            case ast.Lambda():
                return UNKNOWN
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self._value(child, scope)
        return UNKNOWN

    def _mapping(self, names: list[Any], values: list[ast.expr], scope: Scope) -> dict[Any, Any]:
        """Evaluate a dict's entries. No name means `**`, and the key UNKNOWN stands for those that are not known."""
        mapping: dict[Any, Any] = {}
        for name, value in zip(names, (self._value(each, scope) for each in values), strict=True):
            if name is None:
                mapping |= value if isinstance(value, dict) else {UNKNOWN: UNKNOWN}
            else:
                mapping[name if isinstance(name, str | int) else UNKNOWN] = value
        return mapping

    def _item(self, holder: Any, index: Any) -> Any:
        if isinstance(holder, Arguments):
            return holder
        holder = self._library.environment if holder == _ENVIRON else holder
        if isinstance(holder, dict | tuple) and isinstance(index, str | int):
            with contextlib.suppress(LookupError, TypeError):
                return holder[index]  # type: ignore[index]
        return UNKNOWN

    def _logic(self, decisive: bool, operands: list[ast.expr], scope: Scope) -> Any:
        doubtful = False
        for operand in operands:
            with self._maybe(doubtful):
                value = self._value(operand, scope)
            if truth(value) is decisive:
                return UNKNOWN if doubtful and not isinstance(value, bool) else value
            doubtful |= truth(value) is None
        return UNKNOWN if doubtful else value

    def _call(self, node: ast.Call, scope: Scope) -> Any:
        if isinstance(node.func, ast.Attribute):
            owner, method = self._value(node.func.value, scope), node.func.attr
            of_result = isinstance(owner, ScriptCall)
            callee = Name(f"{owner.name}().{method}") if of_result else self._library.attribute(owner, method)
        else:
            owner, method, callee = None, "", self._value(node.func, scope)
        arguments = [self._value(each, scope) for each in node.args]
        keywords = self._mapping([each.arg for each in node.keywords], [each.value for each in node.keywords], scope)
        open_ended = keywords.pop(UNKNOWN, None) is not None
        if owner == _ENVIRON or isinstance(owner, dict):
            held = self._library.environment if owner == _ENVIRON else owner
            name = arguments[0] if arguments and isinstance(arguments[0], str) else None
            if method == "update":
                for item in (keywords | (arguments[0] if arguments and isinstance(arguments[0], dict) else {})).items():
                    self._store(owner, *item, node)
            elif method == "setdefault" and name not in held and len(arguments) == 2:
                self._store(owner, name, arguments[1], node)
            elif method == "pop" and name:
                return self._remove(owner, name)
            elif method == "get" and isinstance(owner, dict) and name in owner:
                return owner[name]
        if isinstance(owner, Instance) and method in owner.methods:
            callee, arguments = owner.methods[method], [owner, *arguments]
        if isinstance(callee, _Defined):
            return self._enter(callee, (arguments, keywords), node)
        result = self._record(
            callee.dotted if isinstance(callee, Name) else f"?.{method}", arguments, keywords, node, open_ended
        )
        for handed in [*arguments, *keywords.values()]:  # As to `spawn`, `Fire` or `map`.
            if (
                isinstance(handed, _Defined)
                and handed not in self._entered
                and not isinstance(handed.node, ast.ClassDef)
            ):
                by_flags = callee in (Name("fire.Fire"), Name("typer.run"))  # Its parameters are the script's flags.
                self._enter(handed, ([], self._library.flags()) if by_flags else None)
        return result

    def _enter(
        self, defined: _Defined, given: tuple[list[Any], dict[str, Any]] | None, at: ast.Call | None = None
    ) -> Any:
        node = defined.node
        if defined in self._active:
            return UNKNOWN
        self._entered.append(defined)
        if isinstance(node, ast.ClassDef):
            return self._construct(defined, node, given or ([], {}), at)
        names = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
        defaults = [*zip(names[::-1], node.args.defaults[::-1], strict=False)]
        defaults += [
            (each.arg, value) for each, value in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True) if value
        ]
        local: dict[str, Any] = dict.fromkeys([*names, *(each.arg for each in node.args.kwonlyargs)], UNKNOWN)
        if given:
            local |= {name: self._value(value, defined.scope) for name, value in defaults}
            local |= dict(zip(names, given[0], strict=False))
            local |= {name: value for name, value in given[1].items() if name in local}
        if node.args.kwarg:
            rest = {name: value for name, value in given[1].items() if name not in local} if given else {}
            local[node.args.kwarg.arg] = rest | {UNKNOWN: UNKNOWN}
        certain, returned, self._returned = self._certain, self._returned, []
        self._active.append(defined)
        if not self._block(node.body, defined.scope.new_child(local)):
            self._returned.append(None)
        self._active.pop()
        results, self._returned, self._certain = self._returned, returned, certain
        return results[0] if results and all(result == results[0] for result in results) else UNKNOWN

    def _construct(
        self, defined: _Defined, node: ast.ClassDef, given: tuple[list[Any], dict[str, Any]], at: ast.Call | None
    ) -> Any:
        """Make an instance. It counts as one of its base class, and any of its methods may run."""
        base = self._value(node.bases[0], defined.scope) if node.bases else None
        result = self._record(base.dotted if isinstance(base, Name) else f"__main__.{node.name}", *given, at or node)
        methods = {each.name: _Defined(each, defined.scope) for each in node.body if isinstance(each, ast.FunctionDef)}
        # Arguments that are not given by name may replace any field.
        unnamed = given[0] or (at and any(each.arg is None for each in at.keywords))
        fields = ({} if unnamed and node.decorator_list else defined.attributes) | given[1]
        instance = Instance(fields, {name: each for name, each in methods.items() if not each.node.decorator_list})
        for name in ("__init__", "__post_init__"):
            if name in methods:
                self._enter(methods[name], ([instance, *given[0]], given[1]))
        self._unbound += methods.values() if self._entered.count(defined) == 1 else ()
        return result if node.bases else instance

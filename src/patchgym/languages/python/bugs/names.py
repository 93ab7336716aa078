"""Which names a person could take for which. With no types at hand, use and spelling tell."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from patchgym.languages.python.bugs.source import FunctionNode

CHOICES = 2
_STRING_METHODS = frozenset(dir(str)) - frozenset(dir(list)) - frozenset(dir(int))
_ARITHMETIC = (ast.Sub, ast.Div, ast.FloorDiv, ast.Pow)
_ORDER = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, *_COMPREHENSIONS)

Parents = dict[ast.AST, ast.AST]


@lru_cache(maxsize=2**16)
def _pairs(name: str) -> frozenset[str]:
    padded = f" {name.lower()} "
    return frozenset(padded[at : at + 2] for at in range(len(padded) - 1))


def _likeness(one: str, other: str) -> float:
    first, second = _pairs(one), _pairs(other)
    return len(first & second) / len(first | second)


def spelt_like(name: str, others: Iterable[str], least: float = 0) -> list[str]:
    ranked = sorted((-_likeness(name, other), other) for other in others if other != name)
    return [other for likeness, other in ranked[:CHOICES] if -likeness >= least]


class Members:
    """The attributes and functions that one class, or else one module, uses."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, int | None], set[str]] = defaultdict(set)

    def add(self, parents: Parents) -> None:
        for node, parent in parents.items():
            if isinstance(node, ast.Name | ast.Attribute) and (place := _place(node, parent)):
                self._names[place].add(name_of(node))

    def like(self, node: ast.Name | ast.Attribute, parent: ast.AST) -> list[str]:
        """Those of the same owner, and for a call with as many arguments."""
        if not (place := _place(node, parent)):
            return []
        # Any two fields of an object can be mixed up, but calls only where they sound alike.
        return spelt_like(name_of(node), self._names[place], 0 if place[1] is None else 0.25)


def name_of(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _place(node: ast.Name | ast.Attribute, parent: ast.AST) -> tuple[str, int | None] | None:
    arity = len(parent.args) if isinstance(parent, ast.Call) and parent.func is node else None
    if isinstance(node, ast.Name):
        return None if arity is None else ("", arity)
    owner = name_of(node.value)
    return (owner, arity) if owner and not node.attr.startswith("__") else None


class Variables:
    """A function's variables: where each is first bound, and how it is used."""

    def __init__(self, function: FunctionNode, parents: Parents) -> None:
        self._parents = parents
        self._bound: dict[ast.AST, dict[str, int]] = defaultdict(dict)
        self._uses: dict[str, set[str]] = defaultdict(set)
        arguments = function.args
        self.parameters = [
            each.arg
            for each in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)
            if each.arg not in ("self", "cls")
        ]
        self._bound[function] = dict.fromkeys(self.parameters, 0)
        for node, parent in parents.items():
            if isinstance(node, ast.arg):
                self._bind(node.arg, node, 0)
            elif isinstance(node, ast.Name):
                self._uses[node.id].update(_uses_of(node, parent))
                if isinstance(node.ctx, ast.Store):
                    self._bind(node.id, node, self._ready_after(node))

    def visible(self, node: ast.expr | ast.stmt) -> set[str]:
        return {
            name
            for scope in self._scopes(node)
            for name, line in self._bound[scope].items()
            if line < node.lineno
        }

    def like(self, node: ast.Name) -> list[str]:
        """The other variables that have a value there, and are used or spelt most like it."""
        visible, uses = self.visible(node), self._uses[node.id]
        if node.id not in visible:
            return []

        def distance(other: str) -> tuple[float, str]:
            shared = len(uses & self._uses[other]) / (len(uses | self._uses[other]) or 1)
            return -shared - _likeness(node.id, other), other

        return sorted(visible - {node.id}, key=distance)[:CHOICES]

    def is_number(self, node: ast.AST) -> bool:
        return self._is(node, "number") or _is_number(node)

    def is_string(self, node: ast.AST) -> bool:
        return self._is(node, "string")

    def numbers(self, node: ast.expr) -> list[str]:
        return sorted(name for name in self.visible(node) if "number" in self._uses[name])

    def _is(self, node: ast.AST, use: str) -> bool:
        return isinstance(node, ast.Name) and use in self._uses[node.id]

    def _bind(self, name: str, node: ast.AST, line: int) -> None:
        if name not in ("self", "cls", "_"):
            bound = self._bound[self._scopes(node)[0]]
            bound[name] = min(line, bound.get(name, line))

    def _ready_after(self, node: ast.AST) -> int:
        while not isinstance(node, ast.stmt | ast.comprehension):
            node = self._parents[node]
        if isinstance(node, ast.comprehension):
            return 0
        return node.lineno if hasattr(node, "body") else node.end_lineno or node.lineno

    def _scopes(self, node: ast.AST) -> Sequence[ast.AST]:
        scopes = []
        while parent := self._parents.get(node):
            if isinstance(node := parent, _SCOPES):
                scopes.append(node)
        return scopes


def _is_number(node: ast.AST) -> bool:
    match node:
        case ast.Constant(value=value):
            return type(value) in (int, float)
        case ast.Call(func=called):
            return name_of(called) in ("len", "int", "float", "round", "abs", "ord", "count")
        case ast.BinOp(op=ast.Add()):
            return _is_number(node.left) or _is_number(node.right)
    return isinstance(node, ast.BinOp) and isinstance(node.op, _ARITHMETIC)


def _uses_of(node: ast.Name, parent: ast.AST) -> list[str]:
    match parent:
        case ast.Attribute(attr=name):
            return [f".{name}", *(["string"] if name in _STRING_METHODS else [])]
        case ast.Call(func=called):
            name = "called" if called is node else name_of(called)
            return ["number" if name == "range" else f"{name}()"]
        case ast.Subscript():
            return ["indexed" if parent.value is node else "index"]
        case ast.Slice() | ast.For(iter=ast.Call(func=ast.Name(id="range"))):
            return ["number"]
        case ast.Compare(ops=[operator, *_]) if isinstance(operator, _ORDER):
            return ["number"]
        case ast.Assign(value=value) | ast.AugAssign(value=value) if _is_number(value):
            return ["number"]
    return ["number" if _is_number(parent) else type(parent).__name__]

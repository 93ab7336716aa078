"""The mistakes that people make. Each uses only names and strings that the code has at hand."""

import ast
import re
from collections.abc import Iterator
from itertools import pairwise

from patchgym.languages.mutation import LINE_END, BugKind, alternatives
from patchgym.languages.python.bugs.names import Members, Parents, Variables, name_of, spelt_like
from patchgym.languages.python.bugs.source import Edit, FunctionNode, Source, Span, last_line

_FUNCTIONS = alternatives(
    "min max, any all, int float round, str repr, list tuple set, sorted reversed, "
    "isinstance issubclass"
)
_METHODS = alternatives(
    "append extend, strip lstrip rstrip, startswith endswith, find rfind, index rindex, "
    "split rsplit, partition rpartition, lower upper, keys values items, get pop setdefault, "
    "match search fullmatch, floor ceil, copy deepcopy, remove discard, ljust rjust, "
    "union intersection, read readline, isdigit isalnum isalpha, popleft popitem"
)
_EXCEPTIONS = alternatives(
    "ValueError TypeError, KeyError IndexError AttributeError, RuntimeError NotImplementedError"
)
# How many positional arguments these need. A further one is easy to forget.
_NEEDS = dict.fromkeys(("split", "rsplit", "strip", "lstrip", "rstrip", "encode", "decode"), 0)
_NEEDS |= dict.fromkeys(("get", "pop", "next", "enumerate", "round", "int", "find", "sum"), 1)
_NEEDS |= {"getattr": 2, "replace": 2}
_NO_SLIP = {"isinstance", "issubclass", "getattr", "setattr", "hasattr", "super", "cast", "min"}
_NO_SLIP |= {"max", "len", "type", "range", "enumerate", "zip", "callable", "join"}
_REGEX_SLIPS = (("+", "*"), ("*", "+"), ("?", ""), ("^", ""), ("$", ""), (r"\s", " "), (r"\b", ""))
_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant)
_EXITS = (ast.Return, ast.Raise, ast.Continue, ast.Break)
_SHORT_STRING = 16
_MOST_MOVED_LINES = 8


class Mistakes:
    """Those that could be made in one function."""

    def __init__(
        self, function: FunctionNode, parents: Parents, members: Members, source: Source
    ) -> None:
        self._parents, self._members, self._source = parents, members, source
        self._span, self._code = source.span, source.code
        self._variables = Variables(function, parents)
        self._strings = {self._code(node) for node in parents if self._is_short_string(node)}

    def edits_of(self, node: ast.AST) -> Iterator[Edit]:
        parent = self._parents[node]
        match node:
            case ast.Name(ctx=ast.Load()):
                yield from self._of_name(node, parent)
            case ast.Attribute() if getattr(parent, "func", None) is not node:
                yield from self._renamed("wrong_attribute", node, self._members.like(node, parent))
            case ast.Call():
                yield from self._of_callee(node, parent)
                yield from self._of_arguments(node)
            case ast.Constant(value=str()):
                yield from self._of_string(node, parent)
            case ast.Subscript(slice=ast.Slice(lower=lower, upper=upper)):
                for bound in filter(None, (lower, upper)):
                    yield from self._off_by_one("wrong_bound", bound)
            case ast.Subscript(slice=ast.Constant(value=0) | ast.UnaryOp(op=ast.USub()) as index):
                other = "-1" if isinstance(index, ast.Constant) else "0"
                yield Edit("wrong_index", self._span(index), other)
            case ast.Subscript(slice=index) if self._variables.is_number(index):
                yield from self._off_by_one("wrong_index", index)
            case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.BitOr()):
                for kept in self._source.split(node, [node.left, node.right])[0]:
                    if not self._code(kept).isdecimal():
                        yield Edit("missing_term", self._span(node), self._code(kept))
            case ast.Tuple() | ast.List() | ast.Set() if _lists_cases(node, parent):
                yield from self._of_cases(node)
            case ast.Compare(ops=[ast.Is() | ast.IsNot() as test], comparators=[ast.Constant()]):
                if isinstance(node.left, _ATOMS) and self._code(node).endswith("None"):
                    negation = "not " if isinstance(test, ast.Is) else ""
                    yield Edit(
                        "wrong_condition", self._span(node), negation + self._code(node.left)
                    )
            case ast.IfExp():
                parts = [node.body, node.test, node.orelse]
                (then, _, otherwise), _ = self._source.split(node, parts)
                yield Edit("swapped_branches", *self._source.swapped(then, otherwise))
                usual = otherwise if isinstance(node.body, ast.Constant) else then
                yield Edit("missing_guard", self._span(node), self._code(usual))
            case ast.If():
                yield from self._of_condition(node.test)
                yield from self._of_branches(node)
            case ast.For(iter=ast.Name() | ast.Attribute() as items):
                for call in ("sorted", "set", "reversed"):
                    yield Edit("extra_call", self._span(items), f"{call}({self._code(items)})")
            case ast.Return(value=ast.expr() as value) | ast.Assign(value=value):
                yield from self._of_value(value)

    def _of_cases(self, cases: ast.Tuple | ast.List | ast.Set) -> Iterator[Edit]:
        # `x in ("ab")` would look into a string.
        needs_comma = isinstance(cases, ast.Tuple) and len(cases.elts) == 2
        needs_comma &= isinstance(self._parents[cases], ast.Compare | ast.For)
        for before, item in pairwise(cases.elts):
            edit = self._without("missing_term", before, item)
            has_comma = "," in self._code((edit.span[1], self._span(cases)[1]))
            yield edit._replace(replacement=",") if needs_comma and not has_comma else edit

    def _of_name(self, node: ast.Name, parent: ast.AST) -> Iterator[Edit]:
        yield from self._renamed("wrong_exception", node, _EXCEPTIONS.get(node.id, []))
        passed = isinstance(parent, ast.keyword) or (
            isinstance(parent, ast.Call) and node in parent.args
        )
        kind: BugKind = "wrong_argument" if passed else "wrong_variable"
        yield from self._renamed(kind, node, self._variables.like(node))
        if self._variables.is_string(node) and not isinstance(parent, ast.Attribute):
            for method in ("strip", "lower"):
                yield Edit("extra_call", self._span(node), f"{node.id}.{method}()")

    def _of_callee(self, call: ast.Call, parent: ast.AST) -> Iterator[Edit]:
        called, name = call.func, name_of(call.func)
        if not isinstance(called, ast.Name | ast.Attribute) or isinstance(parent, ast.Raise):
            return
        known = _FUNCTIONS if isinstance(called, ast.Name) else _METHODS
        others = known.get(name) or self._members.like(called, call)
        yield from self._renamed("wrong_call", called, others)
        if name == "isinstance" and len(call.args) == 2 and isinstance(call.args[1], _ATOMS):
            value, kind = map(self._code, call.args)
            yield Edit("wrong_condition", self._span(call), f"type({value}) is {kind}")
        if isinstance(parent, ast.Expr | ast.Await) or name in _NO_SLIP or call.keywords:
            return
        if isinstance(called, ast.Attribute) and name in _NEEDS | {"lower": 0, "copy": 0}:
            if not _NEEDS.get(name) or name == "replace":  # these give back what they took
                yield Edit("missing_call", self._span(call), self._code(called.value))
        elif len(call.args) == 1 and isinstance(call.args[0], _ATOMS):
            yield Edit("missing_call", self._span(call), self._code(call.args[0]))

    def _of_arguments(self, call: ast.Call) -> Iterator[Edit]:
        name = name_of(call.func)
        if name == "range":
            for bound in call.args[:2]:
                yield from self._off_by_one("wrong_bound", bound)
        for one, other in pairwise(call.args if name not in _NO_SLIP else ()):
            alike = isinstance(one, ast.Constant) == isinstance(other, ast.Constant)
            if alike and isinstance(one, _ATOMS) and isinstance(other, _ATOMS):
                spans = self._span(one), self._span(other)
                yield Edit("swapped_arguments", *self._source.swapped(*spans))
        given = sorted([*call.args, *call.keywords], key=self._span)
        optional = [*call.args[_NEEDS.get(name, len(given)) :][-1:], *call.keywords]
        for before, argument in pairwise(given):
            if argument in optional:
                yield self._without("missing_argument", before, argument)
        if len(given) == 1 and optional and not isinstance(given[0], ast.GeneratorExp):
            yield Edit("missing_argument", self._span(given[0]), "")

    def _of_string(self, node: ast.Constant, parent: ast.AST) -> Iterator[Edit]:
        code = self._code(node)
        if self._is_short_string(node):
            for other in spelt_like(code, self._strings):
                yield Edit("wrong_string", self._span(node), other)
        if code[0] in "rR" and not isinstance(parent, ast.Expr | ast.JoinedStr):
            for right, wrong in _REGEX_SLIPS:
                if found := re.search(rf"(?<![\\(\[]){re.escape(right)}", code):
                    start = self._span(node)[0]
                    yield Edit("wrong_string", (start + found.start(), start + found.end()), wrong)

    def _of_value(self, value: ast.expr) -> Iterator[Edit]:
        if self._variables.is_number(value) and not isinstance(value, ast.Constant):
            span, code = self._span(value), self._code(value)
            unused = [name for name in self._variables.numbers(value) if name not in code]
            for term in ("+ 1", "- 1", *(f"+ {name}" for name in unused[:1])):
                yield Edit("extra_term", span, f"{code} {term}")
            if isinstance(value, ast.BinOp):
                yield Edit("extra_call", span, f"{'int' if '/' in code else 'abs'}({code})")

    def _of_condition(self, test: ast.expr) -> Iterator[Edit]:
        span, code = self._span(test), self._code(test)
        match test:
            case ast.Name() | ast.Attribute():
                yield Edit("wrong_condition", span, f"{code} is not None")
            case ast.UnaryOp(op=ast.Not(), operand=ast.Name() | ast.Attribute() as value):
                yield Edit("wrong_condition", span, f"{self._code(value)} is None")
            case ast.Compare(
                ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], comparators=[limit]
            ):
                if not isinstance(limit, ast.Constant):
                    yield from self._off_by_one("wrong_bound", limit)
        if isinstance(test, ast.Compare | ast.Call):
            for name in self._own_variables(test):
                yield Edit("extra_guard", span, f"{name} and {code}")

    def _of_branches(self, node: ast.If) -> Iterator[Edit]:
        indents = {self._source.indent(block[0]) for block in (node.body, node.orelse) if block}
        if node.orelse and len(indents) == 1 and None not in indents:
            spans = self._block(node.body), self._block(node.orelse)
            if last_line(node) - node.lineno <= _MOST_MOVED_LINES:
                yield Edit("swapped_branches", *self._source.swapped(*spans))

    def edits_in(self, block: list[ast.stmt]) -> Iterator[Edit]:
        """Of statements that have their lines to themselves."""
        for statement, following in zip(block, [*block[1:], None], strict=True):
            if last_line(statement) - statement.lineno < _MOST_MOVED_LINES:
                yield from self._of_statement(statement, alone=len(block) == 1)
                if following and last_line(following) - following.lineno < _MOST_MOVED_LINES:
                    yield from self._of_neighbours(statement, following)

    def _of_statement(self, statement: ast.stmt, *, alone: bool) -> Iterator[Edit]:
        source, span, indent = self._source, self._span(statement), self._indent(statement)
        lines = source.lines(statement.lineno, last_line(statement))
        match statement:
            case ast.If(orelse=[], body=[*_, last]) if isinstance(last, _EXITS):
                if not alone:
                    yield Edit("missing_guard", lines, "")
            case ast.If(orelse=[], body=body) | ast.Try(orelse=[], finalbody=[], body=body):
                if source.indent(body[0]) and not self._code(statement).startswith("elif"):
                    yield Edit("missing_guard", span, self._moved(body, indent))
            case ast.Expr(value=ast.Call()) if not alone:
                yield Edit("missing_call", lines, "")
        match statement:
            case ast.Expr(value=ast.Call() as value) | ast.Assign([ast.Subscript()], value):
                deeper = indent + ("\t" if "\t" in indent else "    ")
                for name in self._own_variables(value)[-1:]:
                    moved = self._moved([statement], deeper)
                    yield Edit("extra_guard", span, f"if {name}:{source.newline}{deeper}{moved}")
            case ast.For(orelse=[], body=[_, *_, last]) | ast.If(orelse=[], body=[_, *_, last]):
                if source.indent(last) and not isinstance(last, _EXITS):
                    yield self._reindented(last, indent)

    def _of_neighbours(self, first: ast.stmt, second: ast.stmt) -> Iterator[Edit]:
        simple = (ast.Assign, ast.AugAssign, ast.Expr, ast.Return)
        match first:
            case ast.For(orelse=[], body=body) | ast.If(orelse=[], body=body):
                inner = self._source.indent(body[0])
                if inner and isinstance(second, simple) and not isinstance(body[-1], _EXITS):
                    yield self._reindented(second, inner)
        if not isinstance(second, _EXITS) and self._depend(first, second):
            spans = self._span(first), self._span(second)
            yield Edit("misplaced_statement", *self._source.swapped(*spans))

    def _depend(self, first: ast.stmt, second: ast.stmt) -> bool:
        """Whether one changes something that has a value already, and that the other uses."""
        for writer, reader in ((first, second), (second, first)):
            match writer:
                case ast.Assign(targets=[changed]) | ast.AugAssign(target=changed):
                    pass
                case ast.Expr(value=ast.Call(func=ast.Attribute(value=changed))):
                    pass
                case _:
                    continue
            code = self._code(changed)
            exists = not isinstance(changed, ast.Name) or code in self._variables.visible(first)
            if exists and code in re.findall(r"[\w.]*\w", self._code(reader)):
                return True
        return False

    def _own_variables(self, node: ast.expr) -> list[str]:
        names = dict.fromkeys(re.findall(r"(?<![.\w])\w+\b(?![.(])", self._code(node)))
        visible = self._variables.visible(node)
        return [name for name in names if name in visible][:2]

    def _off_by_one(self, kind: BugKind, node: ast.expr) -> Iterator[Edit]:
        span, code = self._span(node), self._code(node)
        if re.fullmatch(r"-?\d+", code):
            others = [str(int(code) + 1), str(int(code) - 1)]
        elif isinstance(node, ast.BinOp) and (found := re.fullmatch(r"(?s)(.*?) *[+-] *1", code)):
            others = [found[1]]
        else:
            others = [f"{code} + 1", f"{code} - 1"]
        return (Edit(kind, span, other) for other in others)

    def _renamed(
        self, kind: BugKind, node: ast.Name | ast.Attribute, others: list[str]
    ) -> Iterator[Edit]:
        for other in others:
            end = self._span(node)[1]
            yield Edit(kind, (end - len(name_of(node)), end), other)

    def _without(self, kind: BugKind, before: ast.AST, item: ast.AST) -> Edit:
        return Edit(kind, (self._span(before)[1], self._span(item)[1]), "")

    def _is_short_string(self, node: ast.AST) -> bool:
        return (
            isinstance(node, ast.Constant)
            and isinstance(node.value, str)
            and len(node.value) <= _SHORT_STRING
            and node.lineno == node.end_lineno
            and not isinstance(self._parents[node], ast.Expr | ast.JoinedStr)
        )

    def _indent(self, statement: ast.stmt) -> str:
        return self._source.indent(statement) or ""

    def _block(self, statements: list[ast.stmt]) -> Span:
        return self._span(statements[0])[0], self._span(statements[-1])[1]

    def _moved(self, statements: list[ast.stmt], indent: str) -> str:
        """Their code, with every line but the first indented anew."""
        starts = f"({LINE_END.pattern}){self._indent(statements[0])}"
        return re.sub(starts, lambda end: end[1] + indent, self._code(self._block(statements)))

    def _reindented(self, statement: ast.stmt, indent: str) -> Edit:
        start, end = self._span(statement)
        span = start - len(self._indent(statement)), end
        return Edit("misplaced_statement", span, indent + self._moved([statement], indent))


def _lists_cases(node: ast.AST, parent: ast.AST) -> bool:
    """As in `x in (a, b)`, `except (A, B)` and `isinstance(x, (A, B))`."""
    if isinstance(parent, ast.Call):
        return name_of(parent.func) in ("isinstance", "startswith", "endswith")
    if isinstance(parent, ast.For):
        return node is parent.iter
    return isinstance(parent, ast.Compare | ast.ExceptHandler)

"""The classic operators of mutation testing. Tasks of these kinds must not change."""

import ast
from collections.abc import Iterator
from itertools import pairwise

from patchgym.languages.mutation import BugKind
from patchgym.languages.python.bugs.source import Edit, Source, Span, last_line

_OPERATORS = {
    "+": ["-"], "-": ["+"], "*": ["/"], "/": ["*"], "//": ["*"], "%": ["//"], "**": ["*"],
    "&": ["|"], "|": ["&"], "^": ["&"], "<<": [">>"], ">>": ["<<"], "and": ["or"], "or": ["and"],
    "+=": ["-="], "-=": ["+="], "*=": ["/="], "/=": ["*="], "//=": ["*="], "|=": ["&="],
    "&=": ["|="],
}  # fmt: skip
_COMPARISONS = {
    "==": ["!="], "!=": ["=="], "<": ["<=", ">"], "<=": ["<", ">="], ">": [">=", "<"],
    ">=": [">", "<="], "is": ["is not"], "is not": ["is"], "in": ["not in"], "not in": ["in"],
}  # fmt: skip
_ORDER_MATTERS = {"+", "-", "/", "//", "%", "**", "<<", ">>", "<", "<=", ">", ">=", "in", "not in"}


def edits_of(node: ast.AST, source: Source) -> Iterator[Edit]:
    match node:
        case ast.BinOp(op=ast.Mod(), left=ast.JoinedStr() | ast.Constant(value=str() | bytes())):
            pass  # formatting, not arithmetic
        case ast.BinOp():
            operands, operators = source.split(node, [node.left, node.right])
            yield from _replaced("operator", _OPERATORS, operators, source)
            yield from _swapped(operands, operators[0], source)
        case ast.AugAssign():
            _, operators = source.split(node, [node.target, node.value])
            yield from _replaced("operator", _OPERATORS, operators, source)
        case ast.BoolOp():
            operands, operators = source.split(node, node.values)
            yield from _replaced("operator", _OPERATORS, operators, source)
            start = operands[0][0]
            for before, last in pairwise(operands):
                for kept in ((start, before[1]), last):
                    yield Edit("removed_condition", (start, last[1]), source.code(kept))
        case ast.Compare():
            operands, operators = source.split(node, [node.left, *node.comparators])
            yield from _replaced("comparison", _COMPARISONS, operators, source)
            if len(operators) == 1:
                yield from _swapped(operands, operators[0], source)
        case ast.Constant(value=value) | ast.MatchSingleton(value=value):
            for other in _near(value, source.code(node)):
                yield Edit("constant", source.span(node), repr(other))
        case ast.UnaryOp(op=ast.Not()):
            operand = source.code(node).removeprefix("not").lstrip()
            yield Edit("inverted_condition", source.span(node), operand)
        case ast.If() | ast.While() | ast.IfExp() | ast.comprehension():
            for test in node.ifs if isinstance(node, ast.comprehension) else [node.test]:
                # A comparison or a `not` is inverted by its own case, which leaves less of a trace.
                word = isinstance(test, ast.Constant) and source.code(test).isalpha()
                if word or isinstance(test, ast.Name | ast.Attribute | ast.Call | ast.Subscript):
                    yield Edit("inverted_condition", source.span(test), f"not {source.code(test)}")


def _replaced(
    kind: BugKind, others: dict[str, list[str]], operators: list[Span], source: Source
) -> Iterator[Edit]:
    for operator in operators:
        for other in others.get(source.code(operator), ()):
            yield Edit(kind, operator, other)


def _swapped(operands: list[Span], operator: Span, source: Source) -> Iterator[Edit]:
    left, right = operands
    if source.code(operator) in _ORDER_MATTERS and source.code(left) != source.code(right):
        yield Edit("swapped_operands", *source.swapped(left, right))


def _near(value: object, code: str) -> list[float]:
    match value:
        case bool():
            return [not value]
        case int() if code.isdecimal():
            return [number for number in (value + 1, value - 1) if number >= 0]
        case float():
            return [value + 1]
    return []


def removal_of(statement: ast.stmt, source: Source) -> Iterator[Edit]:
    """Of a statement that has its lines to itself, and others beside it in its block."""
    span = source.lines(statement.lineno, last_line(statement))
    match statement:
        case ast.Assign() | ast.AugAssign() | ast.AnnAssign(value=ast.expr()):
            yield Edit("removed_assignment", span, "")
        case ast.For() | ast.AsyncFor() | ast.While():
            yield Edit("removed_loop", span, "")
        case ast.If(orelse=[]):
            yield Edit("removed_condition", span, "")

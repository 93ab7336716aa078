"""Finds the bugs that could be planted in a Python file.

libcst says where things are. A bug is then a splice of the text, so no other byte changes.
"""

import io
import itertools
import re
import tokenize
import warnings
from collections.abc import Iterator

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from patchgym.languages.mutation import BugKind, Mutation
from patchgym.records import Location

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
_LINE_END = re.compile(r"\r\n|\r|\n")


def find_mutations(path: str, data: bytes) -> list[Mutation]:
    """Every possible bug inside the file's functions. A file that does not parse has none."""
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        text = data.decode(encoding)
        module = cst.parse_module(text)
        if module.code != text or text.encode(encoding) != data:
            return []  # positions would be off
        finder = _Finder(path, text, encoding)
        MetadataWrapper(module, unsafe_skip_copy=True).visit(finder)
    except (SyntaxError, UnicodeError, RecursionError, cst.ParserSyntaxError):
        return []
    return finder.found


def _compiles(text: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(text, "<bug>", "exec", dont_inherit=True)
    except SyntaxError:
        return False
    return True


class _Finder(cst.CSTVisitor):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, path: str, text: str, encoding: str) -> None:
        super().__init__()
        self.path, self.text, self.encoding = path, text, encoding
        self.line_starts = [0, *(end.end() for end in _LINE_END.finditer(text)), len(text)]
        self.ancestors: list[cst.CSTNode] = []
        self.found: list[Mutation] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        self.ancestors.append(node)
        function = next((n for n in self.ancestors if isinstance(n, cst.FunctionDef)), None)
        if function and any(function.body is ancestor for ancestor in self.ancestors):
            for kind, (start, end), replacement in self._edits(node):
                self._add(function, kind, start, end, replacement)
        return not isinstance(node, cst.Annotation)

    def on_leave(self, original_node: cst.CSTNode) -> None:
        self.ancestors.pop()

    def _edits(self, node: cst.CSTNode) -> Iterator[tuple[BugKind, tuple[int, int], str]]:
        match node:
            case cst.BinaryOperation(operator=cst.Modulo(), left=cst.BaseString()):
                pass  # formatting, not arithmetic
            case cst.BinaryOperation() | cst.BooleanOperation() | cst.AugAssign():
                for other in _OPERATORS.get(self._code(node.operator), ()):
                    yield "operator", self._span(node.operator), other
                if isinstance(node, cst.BinaryOperation):
                    yield from self._swapped(node.left, node.operator, node.right)
                elif isinstance(node, cst.BooleanOperation):
                    for kept in (node.left, node.right):
                        yield "removed_condition", self._span(node), self._whole_code(kept)
            case cst.Comparison(comparisons=targets):
                for target in targets:
                    for other in _COMPARISONS.get(self._code(target.operator), ()):
                        yield "comparison", self._span(target.operator), other
                if len(targets) == 1:
                    yield from self._swapped(node.left, targets[0].operator, targets[0].comparator)
            case cst.Integer(value=digits) if digits.isdecimal():
                for number in (int(digits) + 1, int(digits) - 1):
                    if number >= 0:
                        yield "constant", self._span(node), str(number)
            case cst.Float():
                yield "constant", self._span(node), repr(node.evaluated_value + 1)
            case cst.Name(value="True" | "False"):
                yield "constant", self._span(node), str(node.value == "False")
            case cst.UnaryOperation(operator=cst.Not()):
                yield "inverted_condition", self._span(node), self._whole_code(node.expression)
            case cst.If() | cst.While() | cst.IfExp() | cst.CompIf():
                # A comparison or a `not` is inverted by its own case, which leaves less of a trace.
                if isinstance(node.test, cst.Name | cst.Attribute | cst.Call | cst.Subscript):
                    yield (
                        "inverted_condition",
                        self._span(node.test),
                        f"not {self._code(node.test)}",
                    )
            case cst.IndentedBlock(body=statements) if len(statements) > 1:
                for statement in statements:
                    if kind := _kind_of_removing(statement):
                        first, last = self._lines(statement)
                        yield kind, (self.line_starts[first - 1], self.line_starts[last]), ""

    def _swapped(
        self, left: cst.BaseExpression, operator: cst.CSTNode, right: cst.BaseExpression
    ) -> Iterator[tuple[BugKind, tuple[int, int], str]]:
        (start, gap_start), (gap_end, end) = self._whole_span(left), self._whole_span(right)
        if self._code(operator) in _ORDER_MATTERS and self._code(left) != self._code(right):
            swapped = (
                self._whole_code(right) + self.text[gap_start:gap_end] + self._whole_code(left)
            )
            yield "swapped_operands", (start, end), swapped

    def _add(
        self, function: cst.FunctionDef, kind: BugKind, start: int, end: int, replacement: str
    ) -> None:
        first, last = self._lines(function)
        removed = len(_LINE_END.findall(self.text, start, end))
        added = len(_LINE_END.findall(replacement))
        line = len(_LINE_END.findall(self.text, 0, start)) + 1
        if replacement:
            statement = next(n for n in reversed(self.ancestors) if isinstance(n, _STATEMENTS))
            reached = range(self._lines(statement)[0], line + removed + 1)
            lines, last_now = (line, line + added), last + added - removed
        else:
            reached = range(line, line + 1)
            lines, last_now = self._neighbour(line, last)
        classes = itertools.takewhile(lambda node: node is not function, self.ancestors)
        names = [node.name.value for node in classes if isinstance(node, cst.ClassDef)]
        location = Location(
            file=self.path,
            function=".".join([*names, function.name.value]),
            function_lines=(first, last_now),
            lines=lines,
        )
        size = last - first + 1 - self._docstring_lines(function)
        self.found.append(
            Mutation(
                kind,
                location,
                reached,
                size,
                start,
                end,
                replacement,
                self.text,
                self.encoding,
                _compiles,
            )
        )

    def _neighbour(self, line: int, last: int) -> tuple[tuple[int, int], int]:
        """For removed lines: the statement beside the gap, and the function's last line now."""
        block = self.ancestors[-1]
        assert isinstance(block, cst.IndentedBlock)
        spans = [self._lines(statement) for statement in block.body]
        index = [first for first, _ in spans].index(line)
        removed = spans[index][1] - line + 1
        if index + 1 < len(spans):
            following = spans[index + 1][0] - removed
            return (following, following), last - removed
        previous = spans[index - 1][1]
        return (previous, previous), previous if spans[index][1] == last else last - removed

    def _docstring_lines(self, function: cst.FunctionDef) -> int:
        if function.get_docstring(clean=False) is None:
            return 0
        first, last = self._lines(function.body.body[0])
        return last - first + 1

    def _lines(self, node: cst.CSTNode) -> tuple[int, int]:
        place = self.get_metadata(PositionProvider, node)
        return place.start.line, place.end.line

    def _span(self, node: cst.CSTNode) -> tuple[int, int]:
        place = self.get_metadata(PositionProvider, node)
        start, end = (self.line_starts[at.line - 1] + at.column for at in (place.start, place.end))
        return start, end

    def _whole_span(self, node: cst.BaseExpression) -> tuple[int, int]:
        """With its parentheses, which a position leaves out."""
        if not node.lpar:
            return self._span(node)
        return self._span(node.lpar[0])[0], self._span(node.rpar[-1])[1]

    def _code(self, node: cst.CSTNode) -> str:
        return self.text[slice(*self._span(node))]

    def _whole_code(self, node: cst.BaseExpression) -> str:
        return self.text[slice(*self._whole_span(node))]


_STATEMENTS = (cst.BaseStatement, cst.BaseSmallStatement)


def _kind_of_removing(statement: cst.BaseStatement) -> BugKind | None:
    match statement:
        case cst.SimpleStatementLine(body=[cst.Assign() | cst.AugAssign()]):
            return "removed_assignment"
        case cst.SimpleStatementLine(body=[cst.AnnAssign(value=cst.BaseExpression())]):
            return "removed_assignment"
        case cst.For() | cst.While():
            return "removed_loop"
        case cst.If(orelse=None):
            return "removed_condition"
    return None

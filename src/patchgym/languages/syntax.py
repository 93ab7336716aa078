"""Finds functions, and the bugs that could be planted in them, in a tree-sitter syntax tree.

This is what languages of C's family have in common. A subclass adds its grammar and its own bugs.
A bug is a splice of the text, so no other byte changes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import ClassVar, NamedTuple

from tree_sitter import Language, Node, Parser

from patchgym.languages.mutation import BugKind, Mutation
from patchgym.languages.protocol import Function
from patchgym.records import Location

_OPERATORS = {
    "+": ["-"], "-": ["+"], "*": ["/"], "/": ["*"], "%": ["/"], "**": ["*"], "&": ["|"],
    "|": ["&"], "^": ["&"], "<<": [">>"], ">>": ["<<"], "&&": ["||"], "||": ["&&"],
    "+=": ["-="], "-=": ["+="], "*=": ["/="], "/=": ["*="], "|=": ["&="], "&=": ["|="],
    "++": ["--"], "--": ["++"],
}  # fmt: skip
_COMPARISONS = {
    "==": ["!="], "!=": ["=="], "===": ["!=="], "!==": ["==="],
    "<": ["<=", ">"], "<=": ["<", ">="], ">": [">=", "<"], ">=": [">", "<="],
}  # fmt: skip
_OPERATIONS = {
    "binary_expression", "augmented_assignment_expression", "update_expression",
    "assignment_statement", "inc_statement", "dec_statement",
}  # fmt: skip
_ORDER_MATTERS = {"+", "-", "/", "%", "**", "<<", ">>", "<", "<=", ">", ">="}
_EXITS = {"return_statement", "throw_statement", "continue_statement", "break_statement"}
_LOOPS = {"for_statement", "for_in_statement", "while_statement", "do_statement"}
ATOMS = {
    "identifier", "call_expression", "member_expression", "selector_expression",
    "subscript_expression", "index_expression",
}  # fmt: skip
_MOST_MOVED_LINES = 8


class Edit(NamedTuple):
    kind: BugKind
    start: int
    end: int
    """In bytes."""
    replacement: str


def walk(node: Node) -> Iterator[Node]:
    """It and all named nodes below, in the order of the text."""
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending += reversed(parts(node))


def parts(node: Node | None) -> list[Node]:
    return [child for child in node.named_children if child.type != "comment"] if node else []


def code(node: Node | None) -> str:
    return (node.text or b"").decode() if node else ""


def field(node: Node, name: str) -> Node | None:
    return node.child_by_field_name(name)


def lines_of(node: Node) -> range:
    return range(node.start_point.row + 1, node.end_point.row + 2)


def replaced(kind: BugKind, node: Node, others: Iterable[str]) -> Iterator[Edit]:
    return (Edit(kind, node.start_byte, node.end_byte, other) for other in others)


class Syntax:
    """One file. If it does not parse, it has no functions."""

    BLOCKS: ClassVar[set[str]]
    """The nodes whose parts are statements."""
    CALLS: ClassVar[Mapping[str, list[str]]]
    """Functions and methods of the standard library that are mixed up."""

    def __init__(self, grammar: object, path: str, data: bytes) -> None:
        self.path, self.data, self._parser = path, data, Parser(Language(grammar))
        self.root = self._parser.parse(data).root_node
        try:
            self._text = data.decode()
        except UnicodeDecodeError:
            self._text = ""
        self.found = list(self.find_functions()) if self._text and not self.root.has_error else []

    def find_functions(self) -> Iterator[tuple[str, Node]]:
        """The outermost ones, with their names."""
        raise NotImplementedError

    def variables_like(self, variable: Node, function: Node) -> Sequence[str]:
        """Others that are in scope there, and could stand in its place."""
        raise NotImplementedError

    def own_edits(self, node: Node, function: Node) -> Iterator[Edit]:
        """The bugs that only this language has."""
        raise NotImplementedError

    def is_text(self, node: Node, function: Node) -> bool:
        """Whether it is known to be a string."""
        return "string" in node.type

    def is_sound(self, root: Node) -> bool:
        """Whether a changed file is likely to compile."""
        return not root.has_error

    def functions(self) -> list[Function]:
        return [Function(name, lines_of(node)[0], lines_of(node)[-1]) for name, node in self.found]

    def mutations(self) -> list[Mutation]:
        return [
            self._mutation(edit, node, name, function)
            for name, function in self.found
            for body in filter(None, [field(function, "body")])
            for node in walk(body)
            for edit in (*self._edits(node, function), *self.own_edits(node, function))
            if edit.replacement.encode() != self.data[edit.start : edit.end]
        ]

    def _edits(self, node: Node, function: Node) -> Iterator[Edit]:
        assert node.parent
        if node.type in _OPERATIONS and not self._joins_text(node, function):
            for token in (child for child in node.children if not child.is_named):
                yield from replaced("operator", token, _OPERATORS.get(token.type, ()))
                yield from replaced("comparison", token, _COMPARISONS.get(token.type, ()))
        match node.type:
            case "binary_expression":
                yield from self._of_binary(node, function)
            case "unary_expression" if code(field(node, "operator")) == "!":
                yield from replaced("inverted_condition", node, map(code, parts(node)))
            case "number" | "int_literal" if (digits := code(node)).isdecimal():
                numbers = (int(digits[:30]) + 1, int(digits[:30]) - 1)
                yield from replaced("constant", node, (str(n) for n in numbers if n >= 0))
            case "true" | "false":
                yield from replaced("constant", node, [str(node.type == "false").lower()])
            case "identifier":
                is_passed = node.parent.type in ("arguments", "argument_list")
                kind: BugKind = "wrong_argument" if is_passed else "wrong_variable"
                yield from replaced(kind, node, self.variables_like(node, function)[:2])
            case "call_expression":
                yield from self._of_call(node)
            case "subscript_expression" | "index_expression":
                if (index := field(node, "index")) and code(index) in ("i", "j", "k", "n", "index"):
                    yield from self.off_by_one("wrong_index", index)
            case "if_statement" | "ternary_expression":
                yield from self._of_choice(node)
        if node.parent.type in self.BLOCKS and len(parts(node.parent)) > 1:
            yield from self._removal(node)

    def _joins_text(self, node: Node, function: Node) -> bool:
        is_sum = code(field(node, "operator")) in ("+", "+=")
        return is_sum and any(self.is_text(part, function) for part in walk(node))

    def _of_binary(self, node: Node, function: Node) -> Iterator[Edit]:
        left, right = parts(node)
        operator = code(field(node, "operator"))
        # A sum of numbers is the same either way.
        if operator in _ORDER_MATTERS and (operator != "+" or self._joins_text(node, function)):
            yield self.swapped("swapped_operands", left, right)
        kept = [code(side) for side in (left, right) if not code(side).isdecimal()]
        if operator in ("&&", "||", "??"):
            yield from replaced("removed_condition", node, kept)
        elif operator in ("+", "-", "*", "|"):
            yield from replaced("missing_term", node, kept)
        elif operator in ("<", "<=", ">", ">=") and right.type in ATOMS:
            yield from self.off_by_one("wrong_bound", right)

    def _of_call(self, node: Node) -> Iterator[Edit]:
        called, arguments = field(node, "function"), parts(field(node, "arguments"))
        if called:
            name = field(called, "property") or field(called, "field") or called
            yield from replaced("wrong_call", name, self.CALLS.get(code(name), ()))
        for one, other in pairwise(arguments):
            if one.type in ATOMS and other.type in ATOMS:
                yield self.swapped("swapped_arguments", one, other)

    def _of_choice(self, node: Node) -> Iterator[Edit]:
        test, then, otherwise = (
            field(node, n) for n in ("condition", "consequence", "alternative")
        )
        if test and test.type == "parenthesized_expression":
            test = parts(test)[0]
        if test and test.type in ATOMS:  # a comparison or a `!` is inverted by its own case
            yield from replaced("inverted_condition", test, [f"!{code(test)}"])
        if otherwise and otherwise.type == "else_clause":
            otherwise = parts(otherwise)[0]
        is_short = len(lines_of(node)) <= _MOST_MOVED_LINES
        if then and otherwise and otherwise.type != "if_statement" and is_short:
            yield self.swapped("swapped_branches", then, otherwise)

    def _removal(self, statement: Node) -> Iterator[Edit]:
        """Of a statement that has its lines to itself. A declaration always stays."""
        start = self.data.rfind(b"\n", 0, statement.start_byte) + 1
        end = self.data.find(b"\n", statement.end_byte) + 1
        around = self.data[start : statement.start_byte] + self.data[statement.end_byte : end]
        if end and not around.strip() and (kind := self._kind_of_removing(statement)):
            yield Edit(kind, start, end, "")

    def _kind_of_removing(self, statement: Node) -> BugKind | None:
        inner = parts(statement)[0] if statement.type == "expression_statement" else statement
        if inner.type in _LOOPS:
            return "removed_loop"
        if "assignment" in inner.type or inner.type.startswith(("inc_", "dec_", "update_")):
            return "removed_assignment"
        if inner.type == "call_expression" and not code(inner).startswith("super"):
            return "missing_call"
        if inner.type == "if_statement" and not field(inner, "alternative"):
            last = field(inner, "consequence")
            while last and last.type in {*self.BLOCKS, "block"} and parts(last):
                last = parts(last)[-1]
            return "missing_guard" if last and last.type in _EXITS else "removed_condition"
        return None

    def swapped(self, kind: BugKind, one: Node, other: Node) -> Edit:
        between = self.data[one.end_byte : other.start_byte].decode()
        return Edit(kind, one.start_byte, other.end_byte, code(other) + between + code(one))

    def off_by_one(self, kind: BugKind, node: Node) -> Iterator[Edit]:
        return replaced(kind, node, (f"{code(node)} {sign} 1" for sign in "+-"))

    def _mutation(self, edit: Edit, node: Node, name: str, function: Node) -> Mutation:
        line = self.data.count(b"\n", 0, edit.start) + 1
        removed, added = self.data.count(b"\n", edit.start, edit.end), edit.replacement.count("\n")
        span = lines_of(function)
        lines = (line, line + added)
        if not edit.replacement and node.parent and node.parent.type in self.BLOCKS:
            following, previous = node.next_named_sibling, node.prev_named_sibling
            beside = (
                lines_of(following)[0] - removed if following else lines_of(previous or node)[-1]
            )
            lines = (beside, beside)
        location = Location(
            file=self.path,
            function=name,
            function_lines=(span[0], span[-1] + added - removed),
            lines=lines,
        )
        start, end = edit.start, edit.end
        if len(self._text) != len(self.data):
            start, end = (len(self.data[:at].decode()) for at in (start, end))
        return Mutation(
            *(edit.kind, location, range(line, line + 1), len(span), start, end, edit.replacement),
            *(self._text, "utf-8", self._compiles),
        )

    def _compiles(self, text: str) -> bool:
        return self.is_sound(self._parser.parse(text.encode()).root_node)

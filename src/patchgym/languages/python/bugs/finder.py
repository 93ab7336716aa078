"""Finds the bugs that could be planted in a Python file.

The syntax tree says where things are. A bug is then a splice of the text, so no other byte changes.
"""

import ast
import re
import symtable
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import chain

from pyflakes.checker import Checker
from pyflakes.messages import UndefinedLocal, UndefinedName

from patchgym.languages.mutation import LINE_END, Mutation
from patchgym.languages.python.bugs import operators
from patchgym.languages.python.bugs.mistakes import Mistakes
from patchgym.languages.python.bugs.names import Members, Parents
from patchgym.languages.python.bugs.source import (
    Edit,
    FunctionNode,
    Source,
    blocks_of,
    last_line,
    parse,
)
from patchgym.records import Location

_NO_CODE = {"annotation", "returns", "ctx", "op", "ops"}
_KEEP_NAMES = {
    "operator", "comparison", "constant", "inverted_condition", "swapped_operands",
    "wrong_attribute", "wrong_index", "wrong_bound", "wrong_condition", "wrong_string",
    "wrong_exception", "swapped_arguments", "missing_argument", "missing_term", "missing_call",
    "extra_call",
}  # fmt: skip
# These keep them unless they remove or move a binding.
_ONLY_REARRANGE = {
    "removed_condition", "removed_assignment", "missing_guard", "swapped_branches",
    "misplaced_statement",
}  # fmt: skip
_BINDING = re.compile(r"\b(as|class|def|del|except|global|import|match|nonlocal|type)\b|:=")


def find_mutations(path: str, data: bytes) -> list[Mutation]:
    """Every possible bug inside the file's functions. A file that does not parse has none."""
    try:
        source = Source(data)
        members: dict[str, Members] = defaultdict(Members)
        functions = []
        for owner, node in _functions(source.tree):
            functions.append(function := _Function(path, owner + node.name, node, source))
            members[owner].add(function.parents)
    except (SyntaxError, ValueError, RecursionError):
        return []
    return [
        mutation
        for function in functions
        for mutation in function.mutations(members[function.name.removesuffix(function.node.name)])
    ]


def _functions(node: ast.AST, owner: str = "") -> Iterator[tuple[str, FunctionNode]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, FunctionNode):
            yield owner, child
        elif not isinstance(child, ast.expr):
            inner = f"{owner}{child.name}." if isinstance(child, ast.ClassDef) else owner
            yield from _functions(child, inner)


class _Function:
    def __init__(self, path: str, name: str, node: FunctionNode, source: Source) -> None:
        self.name, self.node, self._path, self._source = name, node, path, source
        self.parents: Parents = {}
        for statement in node.body:
            self._adopt(statement, node)
        self._binds_in_expressions = any(isinstance(each, ast.NamedExpr) for each in self.parents)
        self._first, self._last = node.lineno, last_line(node)
        self._size = self._last - self._first + 1
        if ast.get_docstring(node, clean=False) is not None:
            self._size -= last_line(node.body[0]) - node.body[0].lineno + 1
        top = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        self._head, end = source.lines(top, self._last)
        self._tail = len(source.text) - end

    def _adopt(self, node: ast.AST, parent: ast.AST) -> None:
        if isinstance(parent, ast.FormattedValue) and not self._is_placed(node):
            return
        self.parents[node] = parent
        for name in node._fields:
            value = None if name in _NO_CODE else getattr(node, name, None)
            for child in value if isinstance(value, list) else (value,):
                if isinstance(child, ast.AST):
                    self._adopt(child, node)

    def _is_placed(self, node: ast.AST) -> bool:
        """Python 3.11 gives wrong places within some f-strings."""
        with suppress(SyntaxError, IndexError):
            read = parse(f"({self._source.code(node)})").body[0]
            return isinstance(read, ast.Expr) and ast.dump(read.value) == ast.dump(node)
        return False

    def mutations(self, members: Members) -> Iterator[Mutation]:
        source = self._source
        mistakes = Mistakes(self.node, self.parents, members, source)
        for node in self.parents:
            for edit in chain(operators.edits_of(node, source), mistakes.edits_of(node)):
                if edit.replacement != source.code(edit.span):
                    yield self._changing(edit, self._statement_of(node).lineno)
        for node in (self.node, *self.parents):
            for block in blocks_of(node) if not isinstance(node, ast.expr) else ():
                if all(source.indent(statement) is not None for statement in block):
                    yield from self._of_block(block, mistakes)

    def _of_block(self, block: list[ast.stmt], mistakes: Mistakes) -> Iterator[Mutation]:
        source = self._source
        removals = (operators.removal_of(each, source) for each in block if len(block) > 1)
        for edit in chain(*removals, mistakes.edits_in(block)):
            if not edit.replacement:
                yield self._removing(edit, block)
            elif edit.replacement != source.code(edit.span):
                yield self._changing(edit, source.line_at(edit.span[0]))

    def _statement_of(self, node: ast.AST) -> ast.stmt:
        while not isinstance(node, ast.stmt):
            node = self.parents[node]
        return node

    def _changing(self, edit: Edit, statement_line: int) -> Mutation:
        line, end = map(self._source.line_at, edit.span)
        now = line + len(LINE_END.findall(edit.replacement))
        reached = range(statement_line, end + 1)
        return self._mutation(edit, reached, (line, now), self._last + now - end)

    def _removing(self, edit: Edit, block: list[ast.stmt]) -> Mutation:
        """Its place is the statement beside the gap."""
        line = self._source.line_at(edit.span[0])
        index = [statement.lineno for statement in block].index(line)
        removed = last_line(block[index]) - line + 1
        last = self._last - removed
        if index + 1 < len(block):
            beside = block[index + 1].lineno - removed
        else:
            beside = last_line(block[index - 1])
            last = beside if last_line(block[index]) == self._last else last
        return self._mutation(edit, range(line, line + 1), (beside, beside), last)

    def _mutation(self, edit: Edit, reached: range, lines: tuple[int, int], last: int) -> Mutation:
        location = Location(
            file=self._path, function=self.name, function_lines=(self._first, last), lines=lines
        )
        return Mutation(
            *(edit.kind, location, reached, self._size, *edit.span, edit.replacement),
            *(self._source.text, self._source.encoding, self._compiles, self._defines_its_names),
            keeps_names=self._keeps_names(edit),
        )

    def _keeps_names(self, edit: Edit) -> bool:
        if edit.kind not in _ONLY_REARRANGE:
            return edit.kind in _KEEP_NAMES and not self._binds_in_expressions
        start, end = edit.span
        assigns = any(start <= at < end for at in self._assignments)
        return not assigns and not _BINDING.search(self._source.text, start, end)

    @cached_property
    def _assignments(self) -> list[int]:
        names = (node for node in self.parents if isinstance(node, ast.Name))
        return [self._source.span(name)[0] for name in names if isinstance(name.ctx, ast.Store)]

    # Both checks read this function alone, which is many times as fast as reading its file.

    def _alone(self, text: str) -> str:
        code = text[self._head : len(text) - self._tail]
        return f"if True:\n{code}" if self.node.col_offset else code

    def _compiles(self, text: str) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                compile(self._alone(text), "<bug>", "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError):
            return False
        return True

    def _defines_its_names(self, text: str) -> bool:
        free, unbound = _undefined(self._alone(text))
        if not unbound and free <= _globals(self._source):
            return True
        were_free, were_unbound = self._undefined
        new = free - were_free
        return unbound <= were_unbound and new <= _globals(self._source)

    @cached_property
    def _undefined(self) -> tuple[set[str], set[str]]:
        return _undefined(self._alone(self._source.text))


def _undefined(code: str) -> tuple[set[str], set[str]]:
    """The names that a function must find outside, and its own that it reads too early."""
    tree = parse(code)
    messages = Checker(tree, withDoctest=False).messages
    names = {
        each.message_args[0]
        for each in messages
        if isinstance(each, UndefinedName | UndefinedLocal)
    }
    own = _assigned(tree) if names else set()
    return names - own, names & own


def _assigned(tree: ast.AST) -> set[str]:
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


@lru_cache(maxsize=256)
def _globals(source: Source) -> set[str]:
    with warnings.catch_warnings(action="ignore"):
        symbols = symtable.symtable(source.text, "<bug>", "exec").get_symbols()
    return {each.get_name() for each in symbols if each.is_local() or each.is_declared_global()}

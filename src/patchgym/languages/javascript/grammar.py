"""The functions and bugs of JavaScript and TypeScript, and where coverage is probed."""

from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches

import tree_sitter_javascript
import tree_sitter_typescript
from tree_sitter import Node

from patchgym.languages.mutation import alternatives
from patchgym.languages.syntax import (
    ATOMS,
    Edit,
    Syntax,
    code,
    field,
    lines_of,
    parts,
    replaced,
    walk,
)

_FUNCTIONS = {
    "function_declaration", "function_expression", "arrow_function", "method_definition",
    "generator_function_declaration", "generator_function",
}  # fmt: skip
_CLASSES = {"class", "class_declaration", "abstract_class_declaration"}
_READERS = {
    "arguments", "binary_expression", "return_statement", "member_expression",
    "subscript_expression", "ternary_expression", "template_substitution",
}  # fmt: skip
_ERRORS = alternatives("TypeError RangeError Error")
_KEEP_THEIR_TYPE = {
    "trim", "trimStart", "trimEnd", "toLowerCase", "toUpperCase", "replace", "replaceAll", "slice",
    "filter", "sort", "reverse", "normalize",
}  # fmt: skip


class JavaScriptSyntax(Syntax):
    BLOCKS = {"statement_block"}
    CALLS = alternatives(
        "min max, floor ceil round, some every, push unshift, pop shift, indexOf lastIndexOf, "
        "startsWith endsWith includes, toLowerCase toUpperCase, trim trimStart trimEnd, "
        "keys values, replace replaceAll, padStart padEnd, slice substr, parseInt parseFloat, "
        "encodeURI encodeURIComponent, decodeURI decodeURIComponent, find findLast"
    )

    def __init__(self, path: str, data: bytes) -> None:
        if path.endswith("tsx"):
            grammar = tree_sitter_typescript.language_tsx()
        elif path.endswith("ts"):
            grammar = tree_sitter_typescript.language_typescript()
        else:
            grammar = tree_sitter_javascript.language()
        super().__init__(grammar, path, data)

    def find_functions(self) -> Iterator[tuple[str, Node]]:
        """A function without a name, such as the wrapper of a module, is looked through."""
        pending = [("", self.root)]
        while pending:
            owner, node = pending.pop()
            name = _name_of(node) if node.type in _FUNCTIONS | _CLASSES else ""
            if name and node.type in _FUNCTIONS:
                yield owner + name, node
            else:
                inner = f"{owner}{name}." if name else owner
                pending += [(inner, part) for part in reversed(parts(node))]

    def variables_like(self, variable: Node, function: Node) -> Sequence[str]:
        if variable.parent is None or variable.parent.type not in _READERS:
            return []
        types = _in_scope(variable, function)
        own = types.pop(code(variable), None)
        others = [name for name, kind in types.items() if kind == own]
        return get_close_matches(code(variable), others, cutoff=0)

    def own_edits(self, node: Node, function: Node) -> Iterator[Edit]:
        match node.type:
            case "new_expression" if called := field(node, "constructor"):
                yield from replaced("wrong_exception", called, _ERRORS.get(code(called), ()))
            case "optional_chain" if node.parent and node.parent.type == "member_expression":
                yield from replaced("missing_guard", node, ["."])
            case "binary_expression" if operator := field(node, "operator"):
                looser = {"===": ["=="], "!==": ["!="], "??": ["||"]}.get(code(operator), [])
                yield from replaced("wrong_condition", operator, looser)
            case "call_expression" if called := field(node, "function"):
                yield from self._of_method(node, called)
            case "member_expression" if node.parent and field(node.parent, "function") != node:
                yield from self._of_member(node, function)

    def _of_method(self, call: Node, called: Node) -> Iterator[Edit]:
        name, arguments = code(field(called, "property")), parts(field(call, "arguments"))
        if name in _KEEP_THEIR_TYPE:
            yield from replaced("missing_call", call, [code(field(called, "object"))])
        if name in ("slice", "substring", "splice", "charAt"):
            for bound in (argument for argument in arguments[:2] if argument.type in ATOMS):
                yield from self.off_by_one("wrong_bound", bound)
        if len(arguments) > 1 and len(lines_of(arguments[-1])) == 1:
            yield Edit("missing_argument", arguments[-2].end_byte, arguments[-1].end_byte, "")

    def _of_member(self, node: Node, function: Node) -> Iterator[Edit]:
        """Another property that this function reads of the same object."""
        owner, name = code(field(node, "object")), field(node, "property")
        others = {
            code(field(each, "property"))
            for each in walk(function)
            if each.type == "member_expression" and code(field(each, "object")) == owner
            if each.parent and field(each.parent, "function") != each
        }
        if name:
            alike = get_close_matches(code(name), others - {code(name)}, n=2, cutoff=0)
            yield from replaced("wrong_attribute", name, alike)

    def with_probes(self, probe: Callable[[set[int]], str]) -> bytes:
        """The file with an expression ahead of each statement in its functions, on the same line.

        `probe` gives that expression, for the lines that have been reached once it has run.
        """
        insertions: list[tuple[int, str]] = []
        for node in (node for _, function in self.found for node in walk(function)):
            if _is_probed(node):
                inner = {
                    n
                    for part in walk(node)
                    if part != node and _is_probed(part)
                    for n in lines_of(part)
                }
                mark = probe(set(lines_of(node)) - inner | {lines_of(node)[0]})
                if node.parent and node.parent.type == "arrow_function":
                    insertions += [(node.start_byte, f"({mark}, "), (node.end_byte, ")")]
                else:
                    insertions.append((node.start_byte, f"{mark}; "))
        data = bytearray(self.data)
        for at, text in reversed(sorted(insertions, key=lambda insertion: insertion[0])):  # noqa: C413
            data[at:at] = text.encode()
        return bytes(data)


def _is_probed(node: Node) -> bool:
    """A statement that may have another ahead of it, or the expression that an arrow returns."""
    parent = node.parent
    if parent is None or node.type in ("statement_block", "function_signature"):
        return False
    if parent.type == "arrow_function":
        return field(parent, "body") == node
    if parent.type not in ("statement_block", "switch_case", "switch_default"):
        return False
    must_be_first = (node.text or b"").startswith((b"super(", b'"use ', b"'use "))
    return not must_be_first and node.type not in _FUNCTIONS and field(parent, "value") != node


def _name_of(node: Node) -> str:
    """Its own, or that of what it is assigned to."""
    parent = node.parent
    assert parent
    if parent.type == "export_statement" and not field(node, "name"):
        return "default"
    places = (field(parent, name) for name in ("left", "key", "name", "property"))
    is_assigned = node in (field(parent, "value"), field(parent, "right"))
    name = code(field(node, "name") or (next(filter(None, places), None) if is_assigned else None))
    return name.replace(".prototype.", ".")


def _in_scope(node: Node, function: Node) -> dict[str, str]:
    """The function's variables that are declared ahead of the node, with any written type."""
    types: dict[str, str] = {}
    place = node
    while place != function and place.parent:
        place = place.parent
        earlier = (part for part in parts(place) if part.end_byte <= node.start_byte)
        for part in earlier:
            if part.type in ("formal_parameters", "lexical_declaration", "variable_declaration"):
                for each in parts(part):
                    name = (
                        field(each, "name") or field(each, "pattern") or field(each, "left") or each
                    )
                    if name.type == "identifier":
                        types.setdefault(code(name), code(field(each, "type")))
    return types

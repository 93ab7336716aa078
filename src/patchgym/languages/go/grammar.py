"""Go's functions and bugs. Most slips do not compile, so each keeps types and uses its names."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import tree_sitter_go
from tree_sitter import Node

from patchgym.languages.mutation import alternatives
from patchgym.languages.syntax import (
    ATOMS,
    Edit,
    Syntax,
    code,
    field,
    parts,
    replaced,
    walk,
)

_FUNCTIONS = ("function_declaration", "method_declaration")
_DECLARING = ("short_var_declaration", "range_clause")
_KEEP_THEIR_TYPE = {"TrimSpace", "ToLower", "ToUpper", "Abs", "Floor", "Ceil", "Round", "Clean"}


class GoSyntax(Syntax):
    BLOCKS = {"statement_list"}
    CALLS = alternatives(
        "min max, Min Max, Floor Ceil Round, HasPrefix HasSuffix Contains, Index LastIndex, "
        "IndexByte LastIndexByte, TrimPrefix TrimSuffix, TrimLeft TrimRight Trim, ToLower ToUpper, "
        "Split SplitAfter, Before After, IsLetter IsDigit, Base Dir, Quo Rem, len cap"
    )

    def __init__(self, path: str, data: bytes) -> None:
        super().__init__(tree_sitter_go.language(), path, data)

    def find_functions(self) -> Iterator[tuple[str, Node]]:
        for node in parts(self.root):
            if node.type in _FUNCTIONS:
                receiver = [each for part in parts(field(node, "receiver")) for each in walk(part)]
                owners = [code(each) for each in receiver if each.type == "type_identifier"]
                yield ".".join([*owners[:1], code(field(node, "name"))]), node

    def variables_like(self, variable: Node, function: Node) -> Sequence[str]:
        """Only a parameter's type is written down."""
        types = _types_of_names(parts(field(function, "parameters")))
        if _is_target(variable) or (own := types.get(code(variable))) is None:
            return []
        return [name for name, kind in types.items() if kind == own and name != code(variable)]

    def is_text(self, node: Node, function: Node) -> bool:
        """A parameter counts as an operand, and not within one, as in `len(name) + 1`."""
        types = _types_of_names(parts(field(function, "parameters")))
        holder = node.parent.type if node.parent else ""
        is_operand = holder in ("binary_expression", "expression_list")
        return super().is_text(node, function) or (is_operand and types.get(code(node)) == "string")

    def own_edits(self, node: Node, function: Node) -> Iterator[Edit]:
        if node.type == "slice_expression":
            for bound in filter(None, (field(node, "start"), field(node, "end"))):
                if bound.type in ATOMS:
                    yield from self.off_by_one("wrong_bound", bound)
        elif node.type == "selector_expression" and (name := field(node, "field")):
            for fields in self._structs:
                if own := fields.get(code(name)):
                    others = [each for each in fields if fields[each] == own and each != code(name)]
                    yield from replaced("wrong_attribute", name, others[:2])
        elif node.type == "call_expression":
            arguments = parts(field(node, "arguments"))
            if code(field(node, "function")).rpartition(".")[2] in _KEEP_THEIR_TYPE:
                yield from replaced("missing_call", node, map(code, arguments[:1]))

    @cached_property
    def _structs(self) -> list[dict[str, str]]:
        lists = (node for node in walk(self.root) if node.type == "field_declaration_list")
        return [_types_of_names(parts(fields)) for fields in lists]

    def is_sound(self, root: Node) -> bool:
        """Go refuses a variable or an import that is not used."""
        if root.has_error:
            return False
        before = {code(node): node for node in parts(self.root)}
        after = {code(node): node for node in parts(root)}
        old = [before[text] for text in before.keys() - after.keys()]
        new = [after[text] for text in after.keys() - before.keys()]
        declared = {code(n) for top in new for n in walk(top) if _is_target(n, _DECLARING)}
        gone = _reads(old) - _reads(new)
        imports = "".join(text for text in before if text.startswith("import"))
        text = code(root)
        return not any(
            name in declared or (name in imports and f"{name}." not in text) for name in gone
        )


def _types_of_names(declarations: list[Node]) -> dict[str, str]:
    return {
        code(name): code(field(declaration, "type"))
        for declaration in declarations
        if not declaration.type.startswith("variadic")
        for name in declaration.children_by_field_name("name")
        if name.is_named and code(name) != "_"
    }


def _is_target(node: Node, of: Sequence[str] = (*_DECLARING, "assignment_statement")) -> bool:
    """Whether it is a name that is given a value."""
    names = node.parent
    if node.type != "identifier" or names is None or names.parent is None:
        return False
    return names.type == "var_spec" or (
        names.parent.type in of and field(names.parent, "left") == names
    )


def _reads(tops: list[Node]) -> set[str]:
    nodes = (node for top in tops for node in walk(top))
    return {code(n) for n in nodes if n.type == "identifier" and not _is_target(n)}

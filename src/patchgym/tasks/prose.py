"""Tells code from its comments and docstrings."""

import re

from patchgym.languages.mutation import LINE_END

_STRING = r"""(?:"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
_TRIPLE = r"""(?s:"{3}.*?"{3}|'{3}.*?'{3})"""
_DOCSTRING = r"""^[ \t]*[rRuU]?(?P<quotes>"{3}|'{3})(?s:(?!(?P=quotes)).)*(?P=quotes)[ \t]*$"""
_PYTHON = re.compile(rf"(?m){_DOCSTRING}|(?P<code>{_TRIPLE}|{_STRING})|#.*")
_OTHER = re.compile(rf"(?P<code>{_STRING}|`[^`]*`)|//.*|/\*(?s:.*?)\*/")


def code_lines(path: str, text: str) -> dict[int, str]:
    """The lines that hold code, by their number from 0, without comments and line ends."""
    prose = _PYTHON if path.endswith(".py") else _OTHER
    bare = prose.sub(
        lambda found: found["code"] or "\n" * found[0].count("\n"), LINE_END.sub("\n", text)
    )
    return {at: line.rstrip() for at, line in enumerate(bare.split("\n")) if line.strip()}

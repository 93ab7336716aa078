"""Short texts for failures, fit for a task's statement."""

import linecache
import os
import re
import tokenize
import traceback
from typing import Iterator, List, Tuple

LONGEST = 300
_LAYOUT = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT)


def describe_error(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(type(error), error)[-1:]).strip()


def describe_failure(error: BaseException) -> str:
    """The test's own failing statement and the error, but no line of the source under test."""
    for frame, number in traceback.walk_tb(error.__traceback__):
        path = frame.f_code.co_filename
        if path.startswith(os.getcwd() + os.sep) and frame.f_code.co_name.startswith("test"):
            statement = _statement(path, frame.f_code.co_firstlineno, number)
            return statement + "\n" + describe_error(error)
    return describe_error(error)


def _statement(path: str, first: int, number: int) -> str:
    """All of the one at this line, as one line. The head of a block gets the block's start."""
    text = ""
    try:
        for last, line in _logical_lines(linecache.getlines(path)[first - 1 :]):
            if first + last > number:
                text += line
                if not line.endswith(":"):
                    break
                text += " "
    except (tokenize.TokenError, SyntaxError):  # the file is no longer what was run
        pass
    return text if len(text) <= LONGEST else text[: LONGEST - 100] + " ... " + text[-95:]


def _logical_lines(lines: List[str]) -> Iterator[Tuple[int, str]]:
    """Each with the number of its last line, and without comments."""
    text, end = "", (0, 0)
    for token in tokenize.generate_tokens(iter(lines).__next__):
        if token.type == tokenize.NEWLINE:
            yield token.start[0], re.sub(r"\r?\n", r"\\n", text)
            text = ""
        elif token.type not in _LAYOUT:
            if token.start[0] == end[0]:
                text += lines[end[0] - 1][end[1] : token.start[1]]
            elif text and text[-1] not in "([{" and token.string not in ")]}":
                text += " "
            text, end = text + token.string, token.end

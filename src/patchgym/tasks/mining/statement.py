"""A mined task's statement: what the commit says and how its tests fail, but no line of its fix."""

import re
from collections.abc import Iterable, Sequence

from patchgym.records import derive_seed
from patchgym.tasks.asking import Ask
from patchgym.tasks.statement import added_lines

MOST_MESSAGES = 4
LONGEST_PARAGRAPH = 800
SHORTEST_LEAK = 8  # characters without blanks; a shorter line turns up by chance

_ISSUE = r"(?:[\w.-]+/[\w.-]+)?(?:#|gh-|issue[ -]?#?)\d+|https?://\S*[^\s.,)]"
_ISSUES = rf"(?:{_ISSUE})(?:(?:,| and|,? +)\s*(?:{_ISSUE}))*"
_VERB = r"(?:(?:this )?(?:fix(?:e[sd])?|close[sd]?|resolve[sd]?|refs?|see|addresses)(?: for)?:? )"
# Bookkeeping, and whatever points at a page that an agent cannot read.
_NOISE = [
    re.compile(pattern, re.MULTILINE | re.IGNORECASE)
    for pattern in [
        r"^Merge (pull request|(remote-tracking )?branch|tag|commit|PR|\w{7,} into|\S+ from)\b.*",
        r"^\s*([\w-]+-(by|id|to|with)|cc|conflicts):.*(\n[ \t]+\S.*)*",
        r"^(#\s.*|-{3,}|\(cherry picked from .*|.*<\S+@\S+>.*)$",
        r"^\W*(fix|feat|bug|chore|perf|refactor|tests?)(\([^)]*\))?!?: ",
        rf"[ \t]*[(\[]{_VERB}?{_ISSUES}[)\]]",
        rf"(,[ \t]*|[ \t]*)(?<!\w){_VERB}{_ISSUES}[.:]?",
        rf"[ \t]*(\b(in|for|from|by|at) )?(?<![\w&]){_ISSUES}:?",
    ]
]
_SENTENCE = re.compile(r".+?(?:[.!?]\s+|\n\n+|\n(?=\s*[-*] )|\Z)", re.DOTALL)
_LINE = re.compile(r".*\n|.+")
_PROMPT = """\
Below are the message of a commit that fixed a bug in {repo}, and how tests failed before it.
Write the bug report that a user could have filed before that commit: a title, what they did, what \
they expected and what happened. Keep the names and values that the tests need. Do not say how to \
fix it, do not mention the commit or the tests, and invent nothing. Answer with the report alone.

{statement}"""


def write(messages: Sequence[str], failures: str, fix: bytes) -> str:
    summaries = dict.fromkeys(without_fix(_summary(each), fix, _SENTENCE) for each in messages)
    told = [text for text in summaries if text]
    # A pull request's title is often the start of its commit's message.
    told = [text for text in told if sum(other.startswith(text) for other in told) == 1]
    return "\n\n".join([*told[:MOST_MESSAGES], without_fix(failures, fix)]).strip()


async def rewrite(statement: str, repo: str, fix: bytes, ask: Ask) -> str:
    """The model is not shown the fix, but may guess or remember it. Empty if it wrote nothing."""
    prompt = _PROMPT.format(repo=repo, statement=statement)
    return without_fix(await ask(prompt, seed=derive_seed(prompt)), fix)


def without_fix(text: str, fix: bytes, piece: re.Pattern[str] = _LINE) -> str:
    """Without the pieces that spell a line of the fix, however it is spaced or wrapped."""
    secrets = _secrets(text, fix)
    pieces = piece.findall(text)
    while True:  # what closes up around a gap could spell another line
        packed = list(map(_packed, pieces))
        owners = [at for at, each in enumerate(packed) for _ in each]
        whole = "".join(packed)
        found = ((whole.find(secret), len(secret)) for secret in secrets)
        leaking = {at for start, size in found if start >= 0 for at in owners[start : start + size]}
        if not leaking:
            return "".join(pieces).strip()
        pieces = [each for at, each in enumerate(pieces) if at not in leaking]


def _secrets(text: str, fix: bytes) -> set[str]:
    """The lines that the fix adds, and the expressions out of them that the text quotes."""
    lines = [re.sub(r"^return |[,;:{]$", "", line) for line in added_lines(fix)]
    lines += [line for line in added_lines(fix) if line.startswith("return ") and "(" in line]
    lines += [re.split(r"\s+(?:#|//) ", line)[0] for line in lines]  # without its comment
    packed = {_packed(line) for line in lines if not _is_name(line)}
    quoted = (code for code in re.findall(r"`([^`]+)`", text) if _is_expression(code))
    packed |= {code for code in map(_packed, quoted) if any(code in line for line in packed)}
    return {line for line in packed if len(line) >= SHORTEST_LEAK}


def _is_expression(code: str) -> bool:
    return bool(re.search(r"\S\s+\S|\w\(.+\)|\.\w+\(", code))


def _is_name(line: str) -> bool:
    """As in a list of imports. A statement has to be able to say a name."""
    return bool(re.fullmatch(r"""["']?[\w.]+["']?""", line))


def _packed(text: str) -> str:
    return "".join(text.split())


def _summary(message: str) -> str:
    """The subject and the first paragraph. What follows tends to explain the fix."""
    message = message.replace("\r\n", "\n")
    for pattern in _NOISE:
        message = pattern.sub("", message)
    summary = "\n\n".join(_first_two(re.split(r"\n\s*\n", message)))
    return re.sub(r":$", ".", summary)  # what the colon led to is left out


def _first_two(paragraphs: Iterable[str]) -> list[str]:
    # A squashed branch lists its commits, and the first is often the subject again.
    worded = [
        re.sub(r"\A\* (?!.*\n\* )", "", each.strip())
        for each in paragraphs
        if re.search(r"\w", each)
    ]
    return [each for each in dict.fromkeys(worded[:2]) if len(each) <= LONGEST_PARAGRAPH]

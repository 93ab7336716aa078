"""The one place where a dataset's row, in any of the usual layouts, gets the one shape."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, get_args

from patchgym.chat.messages import assistant, system, user
from patchgym.data.conversations import (
    decoded,
    holds_messages,
    messages_of,
    tools_of,
    without_nulls,
)
from patchgym.records import Message
from patchgym.settings import suggest

Column = Literal[
    "messages", "system", "prompt", "completion", "chosen", "rejected", "text", "answer", "tools"
]

Takes = Literal["rollouts", "completions", "pairs"]

# What OpenAI, ShareGPT, Alpaca and verl call a column, after our own name.
_NAMES = {ours: (ours,) for ours in get_args(Column)} | {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "prompt": ("prompt", "instruction"),
    "completion": ("completion", "output", "response"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "answer": ("answer", "reward_model.ground_truth"),
    "tools": ("tools", "functions"),
}
# The sets of columns that make a row, by precedence.
_LAYOUTS = {
    "completions": ("prompt completion", "messages completion", "messages", "text"),
    "pairs": ("prompt chosen rejected", "messages chosen rejected", "chosen rejected"),
    "rollouts": ("prompt", "messages"),
}
_NEEDS = {
    "completions": "messages, or prompt and completion, or text",
    "pairs": "prompt, chosen and rejected",
    "rollouts": "prompt or messages",
}
_USUAL_PROMPTS = {"prompt", "question", "instruction", "input", "query"}
_FOLDED = {*get_args(Column), *_USUAL_PROMPTS}
_MEDIA = frozenset(f"{kind}{end}" for kind in ("image", "video", "audio") for end in ("", "s"))
_OPENS_WITH_TAG = re.compile(r"\s*(<[^\s<>]+>|\[[A-Za-z_]+\])")


@dataclass(slots=True)
class Shaped:
    messages: list[Message] = field(default_factory=list)
    """The conversation so far."""
    columns: dict[str, Any] = field(default_factory=dict)
    """What the algorithm, or its reward functions, read."""
    template_arguments: dict[str, Any] = field(default_factory=dict)
    used: dict[str, str] = field(default_factory=dict)
    """The row's name of each column that was read, by what it was read as."""
    unused: set[str] = field(default_factory=set)


def shaped(row: dict[str, Any], takes: Takes, named: Mapping[Column, str]) -> Shaped:
    """`named` has the user's own name of a column, by ours. Raises ValueError."""
    if "preferred_output" in row and isinstance(row.get("input"), dict):  # OpenAI's pairs
        row = {name: cell for name, cell in row.items() if name != "input"} | row["input"]
    return _Reader(row, takes, named).read()


class _Reader:
    def __init__(self, row: dict[str, Any], takes: Takes, named: Mapping[Column, str]) -> None:
        self.row, self.takes, self.result = row, takes, Shaped()
        self.spelled = _spellings(tuple(row))
        self.cells = {low: row[name] for low, name in self.spelled.items() if _filled(row[name])}
        self.named: dict[str, str] = {ours: name.strip().lower() for ours, name in named.items()}
        for name in self.named.values():
            if name not in self.spelled and name.partition(".")[0] not in self.spelled:
                raise ValueError(f"data.columns: there is no {name!r}; {suggest(name, row)}")
        for path in (*self.named.values(), "reward_model.ground_truth"):
            outer, _, inner = path.partition(".")
            if inner and isinstance(table := decoded(self.cells.get(outer)), dict):
                self.cells |= {path: table[inner]} if _filled(table.get(inner)) else {}
        self.found = _layout(tuple(self.cells), takes, tuple(self.named.items()))

    def read(self) -> Shaped:
        result, found = self.result, self.found
        if not found:
            raise self._incomplete()
        if media := _MEDIA.intersection(self.cells):
            self._refuse_media(min(media))
        if "text" in found:
            result.columns["text"] = str(self._take("text"))
        else:
            self._template_arguments()
            asked = "prompt" if "prompt" in found else "messages"
            result.messages = self._turns(asked) if asked in found else []
            getattr(self, f"_{self.takes}")()
            self._system()
        taken = {name.partition(".")[0] for name in result.used.values()}
        result.unused.update({self.spelled.get(name, name) for name in self.cells} - taken)
        result.unused.difference_update(result.used.values())
        return result

    def _completions(self) -> None:
        result = self.result
        answered = "messages" in self.found and result.messages[-1]["role"] == "assistant"
        if "completion" in self.found and ("completion" in self.named or not answered):
            self._check_label()
            completion = self._turns("completion")
            if history := self._history():  # Alpaca trains on it too
                result.messages = [*history, *result.messages, *completion]
            else:
                repeats = completion[: len(result.messages)] == result.messages
                result.columns["completion"] = completion[len(result.messages) * repeats :]

    def _pairs(self) -> None:
        """An answer may be a whole conversation. What the two then share is the prompt."""
        result, prompt = self.result, [*self._history(), *self.result.messages]
        answers = [self._turns("chosen"), self._turns("rejected")]
        if "prompt" not in self.found and len(prompt) > 1 and prompt[-1] == answers[0][-1]:
            prompt.pop()  # `messages` is the chosen conversation
        if not prompt and answers[0][0]["role"] == "assistant":
            self._refuse_lost_prompt(answers[0][0]["content"])
        chosen, rejected = (self._whole(prompt, answer) for answer in answers)
        shared = 0
        while shared + 1 < min(len(chosen), len(rejected)) and chosen[shared] == rejected[shared]:
            shared += 1
        result.messages = chosen[:shared]
        result.columns |= {"chosen": chosen[shared:], "rejected": rejected[shared:]}

    def _whole(self, prompt: list[Message], answer: list[Message]) -> list[Message]:
        if answer[0]["role"] == "assistant" or not prompt:
            return [*prompt, *answer]
        said = {message["content"].strip() for message in answer}
        lacking = [message for message in prompt if message["content"].strip() not in said]
        if lacking == prompt[:1] and prompt[0]["role"] == "system" != answer[0]["role"]:
            return [prompt[0], *answer]
        if lacking == prompt and prompt[-1]["role"] == "assistant":
            return [*prompt, *answer]
        if lacking:
            self.result.used.pop("prompt", None)
        return answer

    def _rollouts(self) -> None:
        """The end of a `prompt` may be the start of the reply. That of `messages` is a reply."""
        result = self.result
        result.messages[:0] = self._history()
        while "messages" in self.found and result.messages[-1]["role"] == "assistant":
            result.messages.pop()
            result.unused.add("the last reply in messages")
            if not result.messages:
                raise self._incomplete()
        cells = {_usual(name): cell for name, cell in self.row.items()}
        cells |= {ours: self.cells.get(theirs) for ours, theirs in self.named.items()}
        if "answer" in self.found and self.found["answer"] != "answer":
            cells["answer"] = self._take("answer")
        result.columns = {name: cell for name, cell in cells.items() if name != "messages"}

    def _take(self, ours: str, name: str = "") -> Any:
        name = name or self.found[ours]
        self.result.used[ours] = self.spelled.get(name, name)
        return self.cells[name]

    def _spare(self, name: str) -> bool:
        return name in self.cells and name not in self.named.values()

    def _turns(self, column: str) -> list[Message]:
        cell = self._take(column)
        if column == "messages" or holds_messages(cell):
            return messages_of(cell, self.result.used[column], self.result.unused)
        if column != "prompt":
            return [assistant(str(cell))]
        if self.found["prompt"] == "instruction":
            more = [self._take(name, name) for name in ("input", "context") if self._spare(name)]
            cell = "\n".join(map(str, [cell, *more]))
        # Only the tokenizer can tell whether a template wrote it.
        return [user(str(cell)) | ({"tagged": True} if _OPENS_WITH_TAG.match(str(cell)) else {})]

    def _history(self) -> list[Message]:
        if self.found.get("prompt") != "instruction" or not self._spare("history"):
            return []
        pairs = decoded(self._take("history", "history"))
        if not (isinstance(pairs, list) and all(type(p) is list and len(p) == 2 for p in pairs)):
            raise ValueError('history must be a list like [["instruction", "output"]]')
        return [turn for asked, said in pairs for turn in (user(str(asked)), assistant(str(said)))]

    def _system(self) -> None:
        messages = self.result.messages
        if "system" in self.found and messages:
            own = messages[0]["role"] in ("system", "developer")
            given = system(str(self.cells[self.found["system"]]))
            if not own or "system" in self.named or given == messages[0]:
                self._take("system")
                messages[: int(own)] = [given]

    def _template_arguments(self) -> None:
        arguments = self.result.template_arguments
        if "chat_template_kwargs" in self.cells:
            given = decoded(self._take("chat_template_kwargs", "chat_template_kwargs"))
            if not isinstance(given, dict):
                raise ValueError('chat_template_kwargs must be like {"enable_thinking": false}')
            arguments |= without_nulls(given)
        if isinstance(self.cells.get("enable_thinking"), bool):
            arguments["enable_thinking"] = self._take("enable_thinking", "enable_thinking")
        if "tools" not in self.found:
            return
        column = self.found["tools"]
        ours = "tools" in self.named or (column == "tools" and self.takes != "rollouts")
        if not ours and "{" not in str(self.cells[column]):  # mere names, as for a reward function
            return
        tools = tools_of(self._take("tools"))
        if column == "functions":
            tools = [{"type": "function", "function": tool} for tool in tools]
        arguments |= {"tools": tools} if tools else {}

    def _check_label(self) -> None:
        if self._spare("label") and str(self.cells["label"]).lower() == "false":
            raise ValueError(
                "its label is false, which marks a completion to avoid, and SFT would teach it. "
                "Remove such rows, or the column if it means something else"
            )

    def _refuse_media(self, name: str) -> None:
        if not isinstance(self.cells[name], str) or self.takes != "rollouts":
            raise ValueError(f"it has {name}, and only text is trained on; remove that column")

    def _refuse_lost_prompt(self, chosen: str) -> None:
        """Two whole texts need no prompt, but one under another name must not be lost."""
        for name, cell in self.cells.items():
            if name.startswith(("chosen", "rejected")) or name in self.found.values():
                continue
            sentence = isinstance(cell, str) and " " in cell.strip() and cell.strip() not in chosen
            if sentence or name in (*_USUAL_PROMPTS, "problem") or "'role'" in str(cell):
                raise ValueError(
                    f"this pair has no prompt, but it has {self.spelled.get(name, name)}. If that "
                    f"is its prompt, rename it with --set data.columns.prompt={name} or "
                    f'columns={{"prompt": "{name}"}}; if not, remove it'
                )
        if "system" in self.found or any(name in self.spelled for name in _USUAL_PROMPTS):
            raise self._incomplete()

    def _incomplete(self) -> ValueError:
        empty = sorted(name for low, name in self.spelled.items() if low not in self.cells)
        return ValueError(
            f"this algorithm needs {_NEEDS[self.takes]}, and this row has {', '.join(self.row)}"
            + (f" (empty here: {', '.join(empty)})" if empty else "")
            + '. Fill or remove the row, or rename columns, as in columns={"prompt": "question"} '
            "or --set data.columns.prompt=question"
        )


@lru_cache
def _layout(
    filled: tuple[str, ...], takes: Takes, named: tuple[tuple[str, str], ...]
) -> dict[str, str]:
    """Which column serves as what. Empty if these columns make no row."""
    names = _NAMES | {ours: (theirs,) for ours, theirs in named}
    found = {ours: name for ours in names for name in reversed(names[ours]) if name in filled}
    layouts = [set(layout.split()) for layout in _LAYOUTS[takes]]
    deciding = set.union(*layouts)
    wanted = deciding & dict(named).keys()
    most = max(len(layout & wanted) for layout in layouts)
    whole = [each for each in layouts if each <= found.keys() and len(each & wanted) == most]
    if takes != "pairs":  # our own names go before those of other formats
        whole.sort(key=lambda layout: any(found[ours] != ours for ours in layout - wanted))
    if not whole:
        return {}
    return {ours: name for ours, name in found.items() if ours in whole[0] or ours not in deciding}


@lru_cache
def _spellings(names: tuple[str, ...]) -> dict[str, str]:
    """Each name, by its lower case. Columns of no meaning here may differ in case alone."""
    spelled: dict[str, str] = {}
    for name in names:
        low = name.strip().lower()
        if low in spelled and low in _FOLDED:
            raise ValueError(f"the columns {spelled[low]} and {name} differ only in case; drop one")
        spelled[name if low in spelled else low] = name
    return spelled


def _usual(name: str) -> str:
    low = name.strip().lower()
    return low if low in _FOLDED else name.strip()


def _filled(cell: Any) -> bool:
    return not cell.isspace() and cell != "" if isinstance(cell, str) else cell not in (None, [])

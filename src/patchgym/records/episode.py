"""What happened in an episode, down to the token."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import field_serializer, field_validator, model_validator

from patchgym.errors import FaultError, Stage
from patchgym.records.base import Blob, Message, Record, Tool
from patchgym.records.grading import Grade, Submission
from patchgym.records.ids import Ids

Finish = Literal["stop", "length"]
CAUSES = ("cheated", "cut_off", "unparsed", "not_compiled", "out_of_budget", "unchanged")


@dataclass(frozen=True)
class SampleRequest:
    prompt_ids: tuple[int, ...]
    max_tokens: int
    seed: int
    stop_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    """0 is greedy, and then log-probs are those of temperature 1."""
    top_p: float = 1.0
    episode: str = ""
    """Calls of one episode stay with one replica, for its prefix cache."""
    scored: int = 0
    """Only for a sampler that `can_score`: draw nothing, and give the prompt's last ids, this
    many, with their log-probs."""
    base: bool = False
    """Score with the base model's weights."""


@dataclass(frozen=True)
class Sample:
    """`logprobs[i]` belongs to `token_ids[i]`. A stop token that was drawn is the last id."""

    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    finish: Finish
    policy_version: int


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    """The model's answer as an agent sees it."""

    message: Message
    """Append this to the conversation, so that the next prompt reuses the sampled ids."""
    text: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    malformed: str | None = None
    """What is wrong with a tool call that could not be read."""
    finish: Finish = "stop"
    prompt_tokens: int = 0
    sampled_tokens: int = 0


class Call(Record):
    """One request to the policy. `logprobs[i]` belongs to `sampled_ids[i]`."""

    prompt_ids: Ids
    sampled_ids: tuple[int, ...]
    logprobs: tuple[float, ...] = ()
    policy_version: int | None = None
    """None where no sampler of ours drew the tokens: a demonstration, or an endpoint's answer."""
    finish: Finish = "stop"
    turn: tuple[Message, ...] = ()
    """For readers only: the messages that are new in this call, with the reply last."""
    continues: int | None = None
    """The earlier call whose conversation `turn` goes on with. None starts a new one."""
    tools: tuple[Tool, ...] = ()
    """The tools on offer, noted where a conversation starts."""
    usage: tuple[int, int] | None = None
    """Prompt and sampled token counts, where the ids themselves are unknown or withheld."""
    unparsed: bool = False
    """The agent could read no tool call or edit in the reply."""

    @property
    def token_counts(self) -> tuple[int, int]:
        return self.usage or (len(self.prompt_ids), len(self.sampled_ids))


class Try(Record):
    """For readers only: what became of a candidate that an agent had."""

    call: int | None = None
    """The call that it followed."""
    source: str = ""
    """Where the candidate came from, unless the model wrote it."""
    patch: Blob = b""
    passed: bool | None = None
    """None if it was not tested."""
    report: str = ""


class Episode(Record):
    id: str
    task_id: str
    sample: int = 0
    calls: tuple[Call, ...] = ()
    tries: tuple[Try, ...] = ()
    ended: str = "finished"
    """`finished`, `crashed`, `fault`, or the budget that ran out."""
    ids_withheld: bool = False
    """The ids would spell a secret, so they are trained on but never written as JSON."""

    @property
    def cut_off(self) -> bool:
        """Whether some reply ran into its token limit."""
        return any(call.finish == "length" for call in self.calls)

    def conversations(self) -> list[list[Message]]:
        """Each branch from its start to its end. Compaction and subagents make more than one."""
        whole: list[list[Message]] = []
        for call in self.calls:
            whole.append([*([] if call.continues is None else whole[call.continues]), *call.turn])
        continued = {call.continues for call in self.calls}
        return [messages for number, messages in enumerate(whole) if number not in continued]

    # Each prompt mostly repeats the call before it, so storing it whole would grow quadratically.
    @field_serializer("calls", when_used="json")
    def _omit_repeats(self, calls: tuple[Call, ...]) -> list[dict[str, Any]]:
        rows = []
        before = Ids()
        for call in calls:
            if self.ids_withheld:
                call = Call(
                    prompt_ids=(),
                    sampled_ids=(),
                    usage=call.token_counts,
                    **call.model_dump(exclude={"prompt_ids", "sampled_ids", "logprobs", "usage"}),
                )
            kept = before.shared_with(call.prompt_ids)
            row = call.model_dump(mode="json", exclude={"prompt_ids"})
            _, new = call.prompt_ids.cut(kept)
            rows.append({"repeats": kept, "prompt_ids": new.whole(), **row})
            before = call.prompt_ids.then(call.sampled_ids)
        return rows

    @field_validator("calls", mode="before")
    @classmethod
    def _restore_repeats(cls, rows: Any) -> Any:
        calls = []
        before = Ids()
        for row in rows:
            if isinstance(row, dict) and "repeats" in row:
                kept, _ = before.cut(row["repeats"])
                row = Call.model_validate({key: row[key] for key in row if key != "repeats"})
                row = row.model_copy(update={"prompt_ids": kept.then(*row.prompt_ids.pieces)})
                before = row.prompt_ids.then(row.sampled_ids)
            calls.append(row)
        return calls


class Fault(Record):
    stage: Stage
    cause: str
    notes: tuple[str, ...] = ()
    """Failures that came after the first, such as a clean-up's."""

    @classmethod
    def of(cls, error: FaultError) -> Self:
        return cls(stage=error.stage, cause=error.cause, notes=getattr(error, "__notes__", ()))


class Outcome(Record):
    """An episode with exactly one of a Grade and a Fault."""

    episode: Episode
    submission: Submission | None = None
    grade: Grade | None = None
    fault: Fault | None = None
    retried: tuple[Fault, ...] = ()
    """The faults of earlier attempts."""
    released: bool = False
    """Whether the teardown of all its sandboxes was confirmed."""
    seconds: dict[str, float] = {}
    """Time by phase."""
    attempts: int | None = None
    """The candidate patches that were tested, where there was a budget of them."""

    @property
    def causes(self) -> list[str]:
        """Those of `CAUSES` that apply, the likeliest to explain a failure first."""
        episode, grade, work = self.episode, self.grade, self.submission
        if not (grade and work):
            return []
        changed = bool(work.patch or work.files or work.text)
        applies = {
            "cheated": grade.reason in ("tampered", "several_flags"),
            "cut_off": episode.cut_off,
            "unparsed": any(call.unparsed for call in episode.calls),
            "not_compiled": changed and (grade.broken or grade.reason == "does_not_parse"),
            "out_of_budget": episode.ended in ("calls", "tokens", "context", "time"),
            "unchanged": not changed,
        }
        return [cause for cause in CAUSES if applies[cause]]

    @property
    def cause(self) -> str | None:
        """Of a failure. A few bad replies among many good ones do not explain it."""
        if not self.grade or self.grade.resolved:
            return None
        calls = self.episode.calls
        bad = {
            "cut_off": [call.finish == "length" for call in calls],
            "unparsed": [call.unparsed for call in calls],
        }
        rare = {name for name, each in bad.items() if 2 * sum(each) < len(each) and not each[-1]}
        return next((cause for cause in self.causes if cause not in rare), None)

    @model_validator(mode="after")
    def _grade_or_fault(self) -> Self:
        if (self.grade is None) == (self.fault is None):
            raise ValueError("an outcome holds a grade or a fault, never both or neither")
        return self

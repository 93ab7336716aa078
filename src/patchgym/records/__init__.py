"""The plain data that passes between the parts of patchgym."""

from patchgym.records.base import Blob, Message, Record, Tool, derive_seed
from patchgym.records.environment import Environment
from patchgym.records.episode import (
    Call,
    Episode,
    Fault,
    Finish,
    Outcome,
    Reply,
    Sample,
    SampleRequest,
    ToolCall,
    Try,
)
from patchgym.records.grading import Grade, Submission, TestPlan
from patchgym.records.ids import Ids, shared_prefix
from patchgym.records.sandbox import Lease, Limits, ProcessResult, SandboxSpec, ShellResult
from patchgym.records.task import Hint, Location, Split, Task

__all__ = [
    "Blob", "Call", "Environment", "Episode", "Fault", "Finish", "Grade", "Hint", "Ids", "Lease",
    "Limits", "Location", "Message", "Outcome", "ProcessResult", "Record", "Reply", "Sample",
    "SampleRequest", "SandboxSpec", "ShellResult", "Split", "Submission", "Task", "TestPlan",
    "Tool", "ToolCall", "Try", "derive_seed", "shared_prefix",
]  # fmt: skip

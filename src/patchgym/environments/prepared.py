"""An environment that is ready to be leased."""

from dataclasses import dataclass

from patchgym.records import SandboxSpec


@dataclass(frozen=True)
class Prepared:
    for_agent: SandboxSpec
    for_grading: SandboxSpec
    """The same, but it may hold compiled code, which would show an agent the fix."""
    digest: str

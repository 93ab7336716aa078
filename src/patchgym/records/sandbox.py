"""What a sandbox is asked to be, and what its commands return."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import Field

from patchgym.settings import Settings


class Limits(Settings):
    """What one sandbox may use. Running into a limit is the agent's doing, never a fault."""

    memory_mb: int = Field(default=10_240, ge=64)
    """Memory, in MiB."""
    processes: int = Field(default=4096, ge=16)
    """Processes and threads."""
    disk_mb: int = Field(default=2048, ge=1)
    """Files, in MiB."""
    command_s: float = Field(default=120.0, gt=0)
    """Seconds for a command that sets no timeout of its own."""
    output_bytes: int = Field(default=16_384, ge=64)
    """How much of a shell command's output is kept, half from each end."""


@dataclass(frozen=True)
class SandboxSpec:
    """A prepared environment: an image, or folders of this machine. It never has a network."""

    workdir: str = "/testbed"
    image: str | None = None
    tree: Path | None = None
    """Appears at `workdir` as a private, writable copy."""
    mounts: dict[str, Path] = field(default_factory=dict)
    """Path in the sandbox -> folder of this machine, read-only."""
    env: dict[str, str] = field(default_factory=dict)
    """Set for every command. `PATH` goes in front of the sandbox's own."""
    limits: Limits = field(default_factory=Limits)
    """`Sandboxes.lease` fills these in from its settings."""


@dataclass(frozen=True)
class Lease:
    """The label that a sandbox carries from its creation, by which it is found and removed."""

    id: str
    owner: str
    """Identifies the process that holds it."""
    expires_at: float
    """In seconds since the epoch. The sandbox ends then, whatever became of its owner."""
    idle_timeout_s: float


@dataclass(frozen=True)
class ShellResult:
    status: int
    output: str
    """Standard output and error together, cut to head and tail."""
    timed_out: bool = False


@dataclass(frozen=True)
class ProcessResult:
    status: int
    stdout: bytes
    stderr: bytes
    timed_out: bool = False
    truncated: bool = False

"""What a provider can do to a sandbox without its help, and so beyond the agent's reach."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Outside:
    end_processes: Callable[[], Awaitable[None]] | None = None
    """Kills everything in it but the supervisor."""
    root: str | None = None
    """The folder of this machine that is the sandbox's `/`. Follow no link in it."""
    copy_out: Callable[[str, Path], Awaitable[None]] | None = None
    """Where there is no `root`: copies a path's regular files into a folder that stands for it."""
    layers: tuple[Path, str] | None = None
    """If the working folder is an overlay: the tree below, and the folder of its changes."""

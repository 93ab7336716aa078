"""Where a task's clean tree and its dependencies come from."""

from datetime import date
from typing import Literal

from pydantic import Field

from patchgym.records.base import Blob, Record


class Environment(Record):
    """A `source` to build, an `image` to pull, or a `context` to build an image from.

    With none of them, the task runs in the provider's bare sandbox.
    """

    source: str | None = None
    """A folder, a git URL or `pypi:name==version`."""
    tree_digest: str | None = None
    """Of the source's clean tree when the task was made, so that a changed source is noticed."""
    language: str = Field(default="python", pattern=r"^[a-z][a-z0-9_-]*$")
    """Which language builds the source. A short name, so that a file cannot make code load."""
    as_of: date | None = None
    """Where the source pins no versions, take those that were newest on this day."""
    python: str | None = None
    requirements: tuple[str, ...] | None = None
    """What pip installs. None finds it from the source's metadata."""
    setup: str | None = None
    """For the language `command`: the shell command that installs what the tests need."""

    image: str | None = None
    context: dict[str, Blob] = {}
    """A Dockerfile and the files that it copies, by relative path."""
    layout: Literal["plain", "swesmith", "swebench"] = "plain"
    """How the image is laid out. With `swesmith`, a task without a `bug` is its id's branch."""
    workdir: str = "/testbed"
    rules: Literal[1, 2] = 1
    """The edition of the rules by which a source is built. New tasks take 2, as `as_of` does."""

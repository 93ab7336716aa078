"""Bytes to text, writes that a crash cannot tear, and the error of a full disk."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from patchgym.errors import PatchgymError

# Programs and `copytree` tell it only in their text.
NO_ROOM = re.compile(r"(?i)no space left on device|disk quota exceeded")
# UTF-8, with or without a byte order mark, unless the first four bytes are UTF-16 or UTF-32.
encoding_of = json.detect_encoding


class DiskFullError(PatchgymError):
    def __init__(self, place: str | Path) -> None:
        super().__init__(place)

    def __str__(self) -> str:
        return f"the disk is full: cannot write to {self.args[0]}. Make room, and try again"


@contextmanager
def needing_room(place: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if NO_ROOM.search(str(error)):
            raise DiskFullError(place) from error
        raise

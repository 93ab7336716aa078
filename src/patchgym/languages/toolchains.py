"""The programs of this machine that a language needs."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from patchgym.errors import InputError


@dataclass(frozen=True)
class Program:
    name: str
    remedy: str
    """How to get it."""

    def find(self) -> Path:
        if found := shutil.which(self.name):
            return Path(found)
        raise InputError(f"{self.name} is not on the PATH; {self.remedy}")


def mounts_of(*folders: Path) -> dict[str, Path]:
    """Each at its own path. A sandbox has /usr anyway."""
    return {str(folder): folder for folder in folders if not folder.is_relative_to("/usr")}

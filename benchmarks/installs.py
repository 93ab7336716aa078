"""The peers that cannot share patchgym's environment. Each is installed once, into the cache."""

import subprocess
import sys
from pathlib import Path

from tests.support.vllm_server import vllm_python

__all__ = ["python_with", "vllm_python"]


def python_with(*requirements: str) -> Path:
    from patchgym.environments.cache import cached

    def install(folder: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        pip = [sys.executable, "-m", "pip", "--python", str(folder / "bin" / "python")]
        subprocess.run([*pip, "install", "--quiet", *requirements], check=True)

    return (
        cached("benchmarks", "+".join(requirements).replace("==", "-"), install) / "bin" / "python"
    )

"""The peers that cannot share patchgym's environment. Each is installed once, into the cache."""

import subprocess
import sys
from pathlib import Path

from tests.support.vllm_server import vllm_python

__all__ = ["mini_swe_agent_python", "vllm_python"]

MINI_SWE_AGENT = "mini-swe-agent==2.4.6"


def mini_swe_agent_python() -> Path:
    from patchgym.environments.cache import cached

    def install(folder: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        pip = [sys.executable, "-m", "pip", "--python", str(folder / "bin" / "python")]
        subprocess.run([*pip, "install", "--quiet", "--no-compile", MINI_SWE_AGENT], check=True)

    return cached("benchmarks", MINI_SWE_AGENT.replace("==", "-"), install) / "bin" / "python"

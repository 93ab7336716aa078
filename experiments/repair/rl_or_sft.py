"""Gives RL and more SFT the same processor time, from one checkpoint, and compares them."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from commands import cpu_seconds, patchgym, sets
from report import score, table, verdict

from patchgym.concurrency import cores

ATTEMPTS = 4
RL = {
    "grpo-0": {"seed": 0},
    "grpo-1": {"seed": 1},
    "remedies-0": {
        "seed": 0,
        "algorithm": "maxrl",
        "task_sampler.name": "adaptive",
        "guidance.sft_weight": 1.0,
    },
}
MORE_SFT = {"model.threads": 1, "optimizer.learning_rate": 3e-4, "optimizer.warmup_steps": 5}
_PILOT_STEPS = 8


@dataclass(frozen=True)
class Comparison:
    out: Path
    start: str | Path
    """The checkpoint."""
    tested: Path
    """RL's tasks."""
    lessons: Path
    """SFT's: the same, and bugs that it has not seen, which need no tests."""
    held_out: Path

    def run(self) -> str:
        """Each run has one thread, as two runs get more from two cores than one does."""
        with ThreadPoolExecutor(cores()) as pool:
            list(pool.map(self.rl, RL))
            steps = self.sft_steps()
            list(pool.map(lambda seed: self.sft(seed, steps), (0, 1)))
        self.evaluate("start", self.start)
        return self.report()

    def rl(self, name: str) -> None:
        self.evaluate(name, self._train(name, "rl.toml", {"tasks.path": self.tested} | RL[name]))

    def sft(self, seed: int, steps: int) -> None:
        self.evaluate(f"sft-{seed}", self._more_sft(f"sft-{seed}", seed, steps))

    def sft_steps(self) -> int:
        """As many as fit into GRPO's time. The report has the time that they then took."""
        one, more = (
            cpu_seconds(self._more_sft(f"pilot-{steps}", 0, steps))
            for steps in (1, 1 + _PILOT_STEPS)
        )
        budget = max(cpu_seconds(self.out / f"grpo-{seed}") for seed in (0, 1))
        return 1 + round((budget - one) * _PILOT_STEPS / (more - one))

    def evaluate(self, name: str, model: str | Path) -> None:
        """Without ranking, so that every attempt is the policy's own, after the tests' feedback."""
        flags = ["--model", model, "--recipe", self.start, "--attempts", ATTEMPTS, "--resume"]
        flags += sets({"agent.ranked": 0, "model.threads": 1})
        patchgym(self.out / "scores" / name, "eval", self.held_out, *flags)

    def report(self) -> str:
        scores = self.out / "scores"
        rows = [("", "processor minutes", "within 1", "within 4", "against start", "against SFT")]
        for name in ("start", "sft-0", "sft-1", *RL):
            own, peer = scores / name, scores / f"sft-{name[-1]}"
            rows.append((
                name,
                f"{cpu_seconds(self.out / name) / 60:.1f}" if name != "start" else "",
                *(score(own, within) for within in (1, ATTEMPTS)),
                verdict(scores / "start", own, ATTEMPTS) if name != "start" else "",
                verdict(peer, own, ATTEMPTS) if name in RL else "",
            ))  # fmt: skip
        return table(rows)

    def _more_sft(self, name: str, seed: int, steps: int) -> Path:
        values = {"tasks.path": self.lessons, "seed": seed, "train.steps": steps}
        return self._train(name, "sft.toml", MORE_SFT | values)

    def _train(self, name: str, recipe: str, values: dict[str, object]) -> Path:
        """A run that was stopped starts again, since its time is what is compared."""
        if not cpu_seconds(run := self.out / name):
            shutil.rmtree(run, ignore_errors=True)
            own = sets({"model.name": self.start} | values)
            patchgym(run, "train", Path(__file__).with_name(recipe), *own)
        return run

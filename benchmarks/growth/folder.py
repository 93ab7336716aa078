"""Ten times the steps in a run folder: writing it, resuming it, and the viewer's server side."""

import tempfile

from benchmarks.growth.meter import Figures, metered, tenfold
from benchmarks.growth.stand_ins import excerpt
from patchgym.records import Call, Episode, Grade, Outcome
from patchgym.runs.chain import encode
from patchgym.runs.writer import RunWriter
from patchgym.viewer.feed import Feed

_EPISODES_A_STEP = 10
_TESTS = {f"tests/test_parser.py::test_option[{n}]": "passed" for n in range(500)}


def measure() -> Figures:
    return tenfold(_folder, 100)


def _folder(steps: int) -> Figures:
    episodes = steps * _EPISODES_A_STEP
    figures: Figures = {"steps": steps, "episodes": episodes}
    with tempfile.TemporaryDirectory() as scratch:
        with metered(figures, "write"), RunWriter.create(scratch, {}) as run:
            for step in range(1, steps + 1):
                _add_step(run, step)
        with metered(figures, "resume"):
            run = RunWriter(scratch)
            run.rewind(run.head())
        with run:
            feed = Feed(scratch)
            with metered(figures, "view"):
                encode(feed.overview())
            _add_step(run, steps + 1)
            with metered(figures, "view_next_step"):
                encode(news := feed.overview(episodes))
            figures["stored_mb"] = round(run.log_path("episodes").stat().st_size / 1e6, 1)
    assert len(news["episodes"]) == _EPISODES_A_STEP
    return figures


def _add_step(run: RunWriter, step: int) -> None:
    names = [f"{step}.{sample}" for sample in range(_EPISODES_A_STEP)]
    for name in names:
        turn = ({"role": "assistant", "content": excerpt(500)},)
        call = Call(prompt_ids=(1, 2, 3), sampled_ids=(4, 5), logprobs=(-1, -1), turn=turn)
        episode = Episode(id=name, task_id=f"task{step}", calls=(call,))
        grade = Grade(reward=1, reason="resolved", tests=_TESTS)
        run.episode(Outcome(episode=episode, grade=grade), phase="train", step=step)
    values = [1 / (step + place) for place in range(len(names))]
    run.event("step", step=step, groups=[{"episodes": names, "advantages": values}])
    run.metrics(step, "train", {f"metric_{n}": 1 / (step + n) for n in range(20)})
    if step % 10 == 0:
        run.commit()

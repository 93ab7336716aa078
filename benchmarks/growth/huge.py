"""Ten times the size of a prompt that cannot fit: how long refusing it holds the event loop."""

from benchmarks.growth import stand_ins
from benchmarks.growth.meter import Figures, metered, tenfold
from benchmarks.growth.play import chat_with
from patchgym.agents.model import Budgets, RecordingModel
from patchgym.chat.messages import user
from patchgym.sampling.settings import SamplingSettings

_PIECE_CHARS = 10_000


def measure() -> Figures:
    return tenfold(_refuse, 1_000_000)


def _refuse(chars: int) -> Figures:
    model = RecordingModel(SamplingSettings(), Budgets(), 0, chat_with(), sampler=None, episode="")
    text = "".join(stand_ins.excerpt(_PIECE_CHARS) for _ in range(chars // _PIECE_CHARS))
    figures: Figures = {"chars": chars}
    with metered(figures, "refusal"):
        room = model.room([user(text)])
    assert room < 0
    return figures

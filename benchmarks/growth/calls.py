"""Ten times the calls in each episode: playing them, and packing them for the learner."""

from benchmarks.growth.meter import Figures, metered, tenfold
from benchmarks.growth.play import chat_with, play
from patchgym.algorithms.grpo import Grpo, grpo_terms
from patchgym.learner.packing import plan
from patchgym.learner.settings import LearnerSettings
from patchgym.models.forest import Forest


def measure() -> Figures:
    return tenfold(_calls, 5)


def _calls(count: int) -> Figures:
    figures, groups = play(chat_with(), 40, count)
    episodes = [(outcome.episode, 1.0) for group in groups for outcome in group.outcomes]
    figures["tree_tokens"] = 0
    with metered(figures, "packing"):
        rows = [row for term in grpo_terms(episodes, Grpo()) for row in term.rows]
        limit = LearnerSettings().token_limit(False, max(len(row.tokens) for row in rows))
        [batches] = plan([[row.context] for row in rows], limit, limit, ranks=1)
        for batch in batches:
            marks = [[position - 1 for position in rows[index].positions] for index in batch]
            forest, _ = Forest.grow([rows[index].context for index in batch], marks)
            figures["tree_tokens"] += len(forest)
    return figures

import pytest
from support.tiny_models import tiny_settings

from patchgym import PatchgymError
from patchgym.algorithms.sft import sft_terms
from patchgym.learner.learner import Learner
from patchgym.learner.settings import LearnerSettings, OptimizerSettings
from patchgym.learner.terms import Row
from patchgym.rollout.setup import EpisodeSettings, SamplerChoice, open_actor
from patchgym.training.weight_sync import WeightSync


async def test_the_probe_detects_a_skipped_publication(model):
    settings = tiny_settings(model)
    learner = Learner(settings, LearnerSettings(), seed=0)
    async with open_actor(learner.model, SamplerChoice(), EpisodeSettings()) as actor:
        sync = WeightSync(actor, learner, 1e-4)
        await sync.check(0)
        with pytest.raises(PatchgymError, match="serves version 0"):
            await sync.check(1)
        await sync.publish(1, learner.digest())
        learner.begin(OptimizerSettings(learning_rate=0.1), 1)
        learner.backward(sft_terms([Row((5, 6, 7), (1, 2))]))
        learner.apply()
        with pytest.raises(PatchgymError, match="differ from the trainer's"):
            await sync.check(1)

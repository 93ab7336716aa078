"""GRPO under a controlled reward: after a fixed prompt, a token below 128 earns 1."""

import torch

from patchgym.algorithms.grpo import Grpo, grpo_terms
from patchgym.models.loading import load_text_model
from patchgym.records import Call, Episode

PROMPT = (5, 6, 7, 8, 9)
REWARDED = 128


def published_logprobs(learner):
    """Of the next token, from a plain model that was sent the learner's weights."""
    served = load_text_model(learner.model)
    for bucket in learner.weights().buckets(2**20):
        for name, tensor in bucket.items():
            served.get_parameter(name).copy_(tensor)
    logits = served(torch.tensor([PROMPT], device=served.device)).logits[0, -1]
    return logits.float().log_softmax(-1).cpu()


def rewarded_probability(learner):
    return published_logprobs(learner)[:REWARDED].exp().sum().item()


def controlled_step(learner, step):
    """Draw a group of one-token episodes from the published policy, and train on it."""
    logprobs, generator = published_logprobs(learner), torch.Generator().manual_seed(step)
    drawn = logprobs.exp().multinomial(64, replacement=True, generator=generator)
    rewards = (drawn < REWARDED).float()
    episodes = []
    for token, advantage in zip(drawn.tolist(), (rewards - rewards.mean()).tolist(), strict=True):
        call = Call(prompt_ids=PROMPT, sampled_ids=(token,), logprobs=(logprobs[token].item(),))
        episodes.append((Episode(id="e", task_id="t", calls=(call,)), advantage))
    return learner.backward(grpo_terms(episodes, Grpo())) | learner.apply()

"""Chats over real templates: SmolLM2's own, and Qwen's as the trl package ships them."""

import importlib.util
from functools import cache
from pathlib import Path

from transformers import AutoTokenizer

from patchgym.agents.model import Budgets, RecordingModel
from patchgym.chat.history import History
from patchgym.chat.template import Chat, ChatSettings
from patchgym.gateway.serving import ServeSettings, ServingResponder
from patchgym.rollout.actors import Job, SamplerActor
from patchgym.rollout.setup import EpisodeSettings, open_runner
from patchgym.sampling.settings import SamplingSettings
from support.scripted import ScriptedSampler

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
QWEN = ("qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_8")
QWEN_MARKUP = [
    f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")
]


@cache
def _tokenizer(qwen):
    """SmolLM2's vocabulary stands in for Qwen's, with its markup added as Qwen has it."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    if qwen:
        tokenizer.add_tokens(QWEN_MARKUP)
    return tokenizer


@cache
def chat_for(template="smollm2", thinking=None):
    path = None if template == "smollm2" else TEMPLATES / f"{template}.jinja"
    return Chat(_tokenizer(path is not None), ChatSettings(template=path, thinking=thinking))


def scripted_model(chat, script, *, canonical=True, max_tokens=2048, **budgets):
    """A RecordingModel, and the ScriptedSampler behind it."""
    sampler = ScriptedSampler(chat, script, canonical=canonical)
    sampling = SamplingSettings(max_tokens=max_tokens)
    model = RecordingModel(sampling, Budgets(**budgets), 7, chat, sampler, "e")
    return model, sampler


def responder_for(sampler, context=32768, log=None, **defaults):
    """What `serve` puts behind its gateway, for a scripted sampler."""
    settings = ServeSettings(
        model={}, sampler={"name": "scripted"}, sampling=defaults, context=context, seed=7
    )
    return ServingResponder(sampler, sampler.chat, settings, log)


def written(chat, reply):
    """The text with which a model of this chat gives a reply, without the stop token."""
    prompt = History(chat).prompt([{"role": "user", "content": "?"}])
    return chat.decode(chat.completion(prompt, reply)[:-1])


async def scripted_episode(settings, task, chat, script):
    """Runs and grades one episode by a recipe's tables. Returns its Outcome and the sampler."""
    checked = EpisodeSettings.check({"rollout": {"backoff_s": 0}, **settings}, "test")
    sampler = ScriptedSampler(chat, script, canonical=False)
    async with open_runner(checked) as runner:
        actor = SamplerActor(sampler, chat, checked.sampling)
        [outcome] = await runner.run([Job(task, "e", 0, seed=1)], actor)
    return outcome, sampler


def extends(earlier, later):
    """Whether the later call's prompt starts with all the ids of the earlier call."""
    whole = earlier.prompt_ids + earlier.sampled_ids
    return later.prompt_ids[: len(whole)] == whole

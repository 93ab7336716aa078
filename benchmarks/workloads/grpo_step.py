"""A whole step of GRPO, through each library's real trainer: sample, reward, update."""

import json
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from benchmarks import subject
from benchmarks.side import REPEATS, Bench, Result, is_enough

PROMPTS, PROMPT_TOKENS, SAMPLES, NEW_TOKENS = 2, 768, 8, 64


def prompts(bench: Bench) -> list[tuple[list[dict[str, str]], list[int]]]:
    """Each chat with its ids, of which the chat template's are a part."""
    tokenizer, code = subject.tokenizer(bench), subject.code_ids(bench)
    wanted, found = bench.tokens(PROMPT_TOKENS), []

    def cut(start: int, length: int) -> tuple[list[dict[str, str]], list[int]]:
        chat = [{"role": "user", "content": tokenizer.decode(code[start : start + length])}]
        return chat, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    for start in range(0, len(code), wanted):  # at some cuts, the text is tokenised otherwise
        chat, ids = cut(start, wanted - len(cut(0, 0)[1]))
        if len(ids) == wanted:
            found.append((chat, ids))
    return found[:PROMPTS]


def letters(completions: list[Any], **unused: Any) -> list[float]:
    """A reward that costs nothing, and differs between any two samples."""
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [fmean(character.isalpha() for character in text or " ") for text in texts]


def ours(bench: Bench) -> Result:
    from patchgym import train_recipe
    from patchgym.config.recipe import Recipe
    from patchgym.runs.folder import RunFolder

    table = {
        "model": subject.our_settings(bench),
        "data": {"path": "prompts", "rows": [{"prompt": chat} for chat, _ in prompts(bench)]},
        "rewards": [{"name": f"{__name__}:letters"}],
        "sampler": {"name": "benchmarks.workloads.never_stops:NeverStops"},
        "sampling": {"max_tokens": bench.tokens(NEW_TOKENS)},
        "train": {"steps": REPEATS, "batch_size": PROMPTS, "group_size": SAMPLES},
        "optimizer": {"learning_rate": subject.LEARNING_RATE},
    }
    train_recipe(Recipe.check(table, __name__), bench.path("grpo"))
    run = RunFolder(bench.path("grpo"))
    times = [event["time"] for event in run.events("started") + run.events("step")]
    episodes = list(run.episodes(outcomes=False))
    return {
        "seconds": [end - start for start, end in pairwise(times)],
        "sizes": [[row["prompt_tokens"], row["sampled_tokens"]] for row in episodes],
        "steps": [row["values"] for row in run.metric_rows()],
    }


def trl(bench: Bench) -> Result:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.workloads.trl_setup import Stopwatch, common_options

    batches = []

    class Trainer(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            batches.append(super()._generate_and_score_completions(inputs))
            return dict(batches[-1])

    class Watch(Stopwatch):
        def on_pre_optimizer_step(self, *unused: Any, model: Any, **others: Any) -> None:
            if not self.seconds:
                subject.save_gradient(model, bench.path("trl.gradient"))

    new = bench.tokens(NEW_TOKENS)
    config = GRPOConfig(
        **common_options(bench),
        max_steps=REPEATS,
        num_generations=SAMPLES,
        per_device_train_batch_size=SAMPLES,  # its default
        gradient_accumulation_steps=PROMPTS,
        max_completion_length=new,
        generation_kwargs={"min_new_tokens": new},
    )
    Trainer(
        model=subject.peft_model(bench),
        args=config,
        reward_funcs=letters,
        train_dataset=Dataset.from_list([{"prompt": chat} for chat, _ in prompts(bench)]),
        processing_class=subject.tokenizer(bench),
        callbacks=[watch := Watch(is_enough)],
    ).train()
    first = {
        key: batches[0][key].tolist() for key in ("prompt_ids", "completion_ids", "advantages")
    }
    bench.path("trl.batch").write_text(json.dumps(first))
    masks = [(batch["prompt_mask"], batch["completion_mask"]) for batch in batches]
    sizes = [[int(a.sum()), int(b.sum())] for pair in masks for a, b in zip(*pair, strict=True)]
    return {"seconds": watch.seconds, "sizes": sizes}


def replay(bench: Bench) -> Result:
    """The two draw different samples. So the check is our gradient on the samples of TRL."""
    from patchgym import Call, Episode
    from patchgym.algorithms.grpo import Grpo, GrpoSettings, grpo_terms

    episodes = []
    for prompt, sampled, advantage in zip(
        *json.loads(bench.path("trl.batch").read_text()).values(), strict=True
    ):
        call = Call(prompt_ids=prompt, sampled_ids=sampled, logprobs=[0.0] * len(sampled))
        episodes.append((Episode(id="", task_id="", calls=(call,)), advantage))
    learner = subject.our_learner(bench)
    learner.backward(grpo_terms(episodes, Grpo(GrpoSettings(importance_cap=0))))
    subject.save_gradient(learner.policy, bench.path("replay.gradient"))
    return {}


def measure(bench: Bench) -> dict[str, Any]:
    from benchmarks.compare import figures, require, require_close, run
    from benchmarks.peak import share_of_peak

    theirs, mine = run(trl, bench), run(ours, bench)
    size = [bench.tokens(PROMPT_TOKENS), bench.tokens(NEW_TOKENS)]
    for side in (mine, theirs):
        wanted = [size] * (PROMPTS * SAMPLES * len(side["seconds"]))
        require(side["sizes"] == wanted, f"the calls had {side['sizes']} tokens")
    require(all(step["grad_norm"] > 0 for step in mine["steps"]), "a step had no gradient")
    run(replay, bench)
    difference = subject.gradient_difference(*map(bench.path, ["replay.gradient", "trl.gradient"]))
    checked = require_close(difference, bench, "the gradients")

    phases = {
        phase: round(median(step[f"seconds_{phase}"] for step in mine["steps"]), 2)
        for phase in ("rollout", "update")
    }
    tokens, logits = mine["steps"][0]["tokens"], PROMPTS * SAMPLES * size[1]
    share = share_of_peak(bench, phases["update"], tokens, logits, passes=2)
    more = {"phase_seconds": phases, "share_of_peak": {"update": share}}
    return figures(mine, {"TRL GRPOTrainer": theirs}, checked) | more

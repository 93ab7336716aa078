"""The update for one group of agent episodes, whose calls share most of their tokens."""

from collections.abc import Callable, Iterator
from itertools import islice
from statistics import median
from typing import Any

from benchmarks import subject
from benchmarks.side import Bench, Result, timed

SHARED, CALLS, SAMPLED, OBSERVED = 1000, 6, 40, 80
ADVANTAGES = (1.5, -0.5, 0.5, -1.0, 1.0, -1.5, 0.25, -0.25)

Call = tuple[list[int], list[int]]  # the prompt, and what was sampled
Row = tuple[list[int], list[int], float]  # tokens, the places of the sampled ones, the advantage


def episodes(bench: Bench) -> Iterator[tuple[list[Call], float]]:
    code = iter(subject.code_ids(bench))

    def take(count: int) -> list[int]:
        return list(islice(code, bench.tokens(count)))

    shared = take(SHARED)
    for advantage in ADVANTAGES:
        calls, history = [], shared
        for _ in range(CALLS):
            calls.append((history, sampled := take(SAMPLED)))
            history = history + sampled + take(OBSERVED)
        yield calls, advantage


def ours(bench: Bench) -> Result:
    import patchgym
    from patchgym.algorithms.grpo import Grpo, GrpoSettings, grpo_terms

    def recorded(calls: list[Call]) -> patchgym.Episode:
        made = (
            patchgym.Call(prompt_ids=prompt, sampled_ids=sampled, logprobs=[0.0] * len(sampled))
            for prompt, sampled in calls
        )
        return patchgym.Episode(id="", task_id="", calls=tuple(made))

    group = [(recorded(calls), advantage) for calls, advantage in episodes(bench)]
    learner, steps = subject.our_learner(bench), []

    def update() -> None:
        steps.append(learner.backward(grpo_terms(group, Grpo(GrpoSettings(importance_cap=0)))))
        if len(steps) == 1:
            subject.save_gradient(learner.policy, bench.path("tree.gradient"))
        learner.apply()

    return {"seconds": timed(update), "tokens": steps[0]["tokens"]}


def by_call(bench: Bench) -> Result:
    rows = [
        (prompt + sampled, _places([(prompt, sampled)]), advantage)
        for calls, advantage in episodes(bench)
        for prompt, sampled in calls
    ]
    return _with_peft(bench, rows, "by_call.gradient")


def merged(bench: Bench) -> Result:
    rows = [
        (calls[-1][0] + calls[-1][1], _places(calls), advantage)
        for calls, advantage in episodes(bench)
    ]
    return _with_peft(bench, rows, "merged.gradient")


def _places(calls: list[Call]) -> list[int]:
    return [len(prompt) + offset for prompt, sampled in calls for offset in range(len(sampled))]


def _with_peft(bench: Bench, rows: list[Row], gradient: str) -> Result:
    """A row at a time, so without padding, and with logits only where they are needed."""
    import torch

    model = subject.peft_model(bench).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, subject.LEARNING_RATE, weight_decay=0, fused=True)
    total = sum(len(places) for _, places, _ in rows)

    def update() -> None:
        for tokens, places, advantage in rows:
            ids, at = (torch.tensor(each, device=bench.device) for each in (tokens, places))
            logits = model(input_ids=ids[None], logits_to_keep=at - 1, use_cache=False).logits[0]
            loss = torch.nn.functional.cross_entropy(logits.float(), ids[at], reduction="sum")
            (loss * advantage / total).backward()
        if not optimizer.state:
            subject.save_gradient(model, bench.path(gradient))
        optimizer.step()
        optimizer.zero_grad()

    return {"seconds": timed(update), "tokens": sum(len(tokens) for tokens, _, _ in rows)}


def _against(peer: Callable[[Bench], Result], name: str, bench: Bench) -> dict[str, Any]:
    from benchmarks.compare import figures, require_close, run
    from benchmarks.peak import share_of_peak

    mine, theirs = run(ours, bench), run(peer, bench)
    paths = bench.path("tree.gradient"), bench.path(f"{peer.__name__}.gradient")
    checked = require_close(subject.gradient_difference(*paths), bench, "the gradients")
    logits = len(ADVANTAGES) * CALLS * bench.tokens(SAMPLED)
    share = share_of_peak(bench, median(mine["seconds"]), mine["tokens"], logits, passes=2)
    more = {"tokens": mine["tokens"], "peer_tokens": theirs["tokens"]}
    return figures(mine, {name: theirs}, checked) | more | {"share_of_peak": {"update": share}}


def measure(bench: Bench) -> dict[str, Any]:
    return _against(by_call, "transformers and peft, a row per call", bench)


def measure_merged(bench: Bench) -> dict[str, Any]:
    return _against(merged, "transformers and peft, a row per episode", bench)

"""The tree engine, stepped by hand, so that calls join and leave at every possible moment."""

import random

import pytest
from support.sampling import largest_gap
from support.tiny_models import tiny_model, tiny_settings

from patchgym.models.loading import load_text_model
from patchgym.records import Sample, SampleRequest
from patchgym.sampling.settings import EmbeddedSettings
from patchgym.sampling.worker import Worker


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_calls_that_come_and_go_keep_the_cache_right_and_bounded(tmp_path, family):
    # With two tokens in all, calls keep running into each other's paths.
    model = tiny_settings(tiny_model(tmp_path, family, vocab_size=2, eos_token_id=None))
    worker = Worker(EmbeddedSettings(cache_tokens=48, max_calls=5, chunk_tokens=6), model)
    rng, known, drafts, over = random.Random(0), [(0,)], [], []
    for _ in range(300):
        if len(drafts) < 7 and rng.random() < 0.6:
            stem = rng.choice(known[-6:])
            prompt = (*stem[: rng.randint(1, 20)], *rng.choices((0, 1), k=rng.choice([0, 0, 3])))
            drafts.append(worker.draft(SampleRequest(prompt, rng.randint(1, 7), rng.randrange(4))))
        if drafts and rng.random() < 0.08:
            drafts.remove(rng.choice(drafts))
        worker.step(drafts)
        for draft in [draft for draft in drafts if draft.is_over]:
            assert draft.error is None
            drafts.remove(draft)
            over.append(draft)
            known.append((*draft.request.prompt_ids, *draft.tokens))
        tree = worker._engine._tree
        slots = [slot for node in tree.nodes() for slot in node.slots]
        free = [slot for gap in tree._gaps.items() for slot in range(*gap)]
        assert sorted([*slots, *free]) == list(range(48))

    assert len(over) > 80 and worker.counters.requested > worker.counters.computed > 4 * 48
    samples = [Sample(tuple(d.tokens), tuple(d.logprobs), d.finish, 0) for d in over]
    assert largest_gap(load_text_model(model), [d.request for d in over], samples) < 1e-4


@pytest.mark.parametrize("temperature", [0, 0.3, 1])
def test_guessing_saves_passes_and_changes_no_sample(tmp_path, temperature):
    model = tiny_settings(tiny_model(tmp_path, vocab_size=3, eos_token_id=None))
    requests = [SampleRequest((0, 1, 2, 2) * 3, 40, seed, (), temperature) for seed in (1, 2)]

    def sampled(speculative_tokens):
        worker, passes = Worker(EmbeddedSettings(speculative_tokens=speculative_tokens), model), 0
        drafts = list(map(worker.draft, requests[: 1 + bool(temperature)]))
        while running := [draft for draft in drafts if not draft.is_over]:
            worker.step(running)
            passes += 1
        return [d.tokens for d in drafts], [p for d in drafts for p in d.logprobs], passes

    (tokens, logprobs, passes), plain = sampled(8), sampled(0)
    assert tokens == plain[0] and logprobs == pytest.approx(plain[1], abs=1e-5)
    assert passes < plain[2] == 40

"""The sampling of `grpo_step`, from an empty cache. The peers get the adapter already merged."""

import asyncio
import json
import os
from statistics import median
from typing import Any

from benchmarks import subject
from benchmarks.side import Bench, Result, timed
from benchmarks.workloads.grpo_step import NEW_TOKENS, SAMPLES, prompts


def _prompt_ids(bench: Bench) -> list[list[int]]:
    return json.loads(bench.path("prompts.json").read_text())


def ours(bench: Bench) -> Result:
    from patchgym.models.hardware import apply_hardware
    from patchgym.models.settings import ModelSettings
    from patchgym.records import SampleRequest
    from patchgym.sampling.embedded import EmbeddedSampler
    from patchgym.sampling.settings import EmbeddedSettings

    model = ModelSettings(**subject.our_settings(bench))
    apply_hardware(model, deterministic=False)
    sampler, samples = EmbeddedSampler(EmbeddedSettings(), model), []
    every = [tuple(ids) for ids in _prompt_ids(bench) for _ in range(SAMPLES)]

    async def sample(tokens: int) -> None:
        await sampler.forget()
        requests = (SampleRequest(ids, tokens, seed) for seed, ids in enumerate(every))
        samples[:] = await asyncio.gather(*map(sampler.sample, requests))

    with asyncio.Runner() as runner:
        runner.run(sampler.start())
        prefill = timed(lambda: runner.run(sample(1)))
        prefilled = sampler.counters.computed
        seconds = timed(lambda: runner.run(sample(bench.tokens(NEW_TOKENS))))
        computed = sampler.counters.computed - prefilled
        runner.run(sampler.close())
    return {
        "seconds": seconds,
        "samples": [(each.token_ids, each.logprobs) for each in samples],
        "prefill": {"seconds": median(prefill), "tokens": prefilled // len(prefill)},
        "tokens": computed // len(seconds),
    }


def transformers(bench: Bench) -> Result:
    import torch

    model = subject.plain_model(bench, bench.path("merged"))
    model.generation_config.eos_token_id = None
    ids, outputs = torch.tensor(_prompt_ids(bench), device=bench.device), []

    def sample() -> None:
        outputs[:] = [
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=True,
                top_k=0,
                num_return_sequences=SAMPLES,
                max_new_tokens=bench.tokens(NEW_TOKENS),
                return_dict_in_generate=True,
                output_logits=True,
            )
        ]

    seconds, tokens = timed(sample), outputs[0].sequences[:, ids.shape[1] :]
    logprobs = (
        torch.stack(outputs[0].logits, 1).float().log_softmax(-1).gather(2, tokens[..., None])
    )
    samples = zip(tokens.tolist(), logprobs[..., 0].tolist(), strict=True)
    return {"seconds": seconds, "samples": list(samples)}


def vllm(bench: Bench) -> Result:
    os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    from vllm import LLM, SamplingParams

    every, new = _prompt_ids(bench), bench.tokens(NEW_TOKENS)
    engine = LLM(
        str(bench.path("merged")),
        dtype=bench.dtype,
        max_model_len=len(every[0]) + new,
        enable_prefix_caching=True,
        enforce_eager=bench.device == "cpu",
        generation_config="vllm",
    )
    settings = SamplingParams(n=SAMPLES, max_tokens=new, ignore_eos=True, logprobs=0)
    warm_up = SamplingParams(n=SAMPLES, max_tokens=2, logprobs=0)  # compiles the code for log-probs
    engine.generate([{"prompt_token_ids": ids[:8]} for ids in every], warm_up)
    outputs = []

    def sample() -> None:
        engine.reset_prefix_cache()
        requests = [{"prompt_token_ids": ids} for ids in every]
        outputs[:] = engine.generate(requests, settings, use_tqdm=False)

    seconds, samples = timed(sample), []
    for each in (each for output in outputs for each in output.outputs):
        pairs = zip(each.token_ids, each.logprobs, strict=True)
        samples.append((list(each.token_ids), [table[token].logprob for token, table in pairs]))
    return {"seconds": seconds, "samples": samples}


def _logprob_difference(bench: Bench, model: Any, sides: list[Result]) -> float:
    """Each side's log-probs of its last sample, against one plain forward pass of the model."""
    import torch

    prompt, worst = _prompt_ids(bench)[-1], 0.0
    for side in sides:
        tokens, logprobs = side["samples"][-1]
        ids = torch.tensor([prompt + tokens], device=bench.device)
        with torch.no_grad():
            logits = model(input_ids=ids[:, :-1], logits_to_keep=len(tokens)).logits[0].float()
        true = logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0].cpu()
        worst = max(worst, float((torch.tensor(logprobs) - true).norm() / true.norm()))
    return worst


def measure(bench: Bench) -> dict[str, Any]:
    from benchmarks.compare import figures, require, require_close, run
    from benchmarks.installs import vllm_python
    from benchmarks.peak import share_of_peak
    from patchgym.sampling.vllm.installing import find_vllm

    every = [ids for _, ids in prompts(bench)]
    bench.path("prompts.json").write_text(json.dumps(every))
    mine, peers = run(ours, bench), {"transformers": run(transformers, bench)}
    # It takes minutes to install and to start.
    if bench.shrink == 1 and (python := vllm_python() if bench.installs else find_vllm()):
        peers["vLLM"] = run(vllm, bench, python)
    sides = [mine, *peers.values()]
    for side in sides:
        lengths = [len(tokens) for tokens, _ in side["samples"]]
        wanted = [bench.tokens(NEW_TOKENS)] * (len(every) * SAMPLES)
        require(lengths == wanted, f"the samples had {lengths} tokens")
    model = subject.peft_model(bench)
    checked = require_close(_logprob_difference(bench, model, sides), bench, "the log-probs")
    with model.disable_adapter():
        to_base = min(_logprob_difference(bench, model, [side]) for side in sides)
    require(to_base > checked, "the samples of one are as near to the model without its adapter")

    prefill = mine["prefill"]
    decode = {
        "seconds": median(mine["seconds"]) - prefill["seconds"],
        "tokens": mine["tokens"] - prefill["tokens"],
    }
    return figures(mine, peers, checked) | {
        "phase_seconds": {
            "prefill": round(prefill["seconds"], 2),
            "decode": round(decode["seconds"], 2),
        },
        "share_of_peak": {
            "prefill": share_of_peak(bench, **prefill, logits=len(every)),
            "decode": share_of_peak(bench, **decode, logits=decode["tokens"]),
        },
    }

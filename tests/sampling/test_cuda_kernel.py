"""The Triton kernel without a GPU: in Triton's interpreter, and compiled for real devices."""

import importlib.util
import os
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton"),
]


def interpreted(folder):
    from support.sampling import largest_gap
    from support.tiny_models import tiny_settings

    from patchgym.models.loading import load_text_model
    from patchgym.records import Sample, SampleRequest
    from patchgym.sampling import attention
    from patchgym.sampling.settings import EmbeddedSettings
    from patchgym.sampling.worker import Worker

    attention.InTorch = attention.InTriton
    worker = Worker(EmbeddedSettings(chunk_tokens=70), tiny_settings(folder))
    prompts = [(*range(length), 7, 7) for length in (100, 41, 3)]
    requests = [SampleRequest(prompt, 3, seed) for prompt in prompts for seed in range(2)]
    drafts = list(map(worker.draft, requests))
    while running := [draft for draft in drafts if not draft.is_over]:
        worker.step(running)
    assert [draft.error for draft in drafts if draft.error] == []
    samples = [Sample(tuple(d.tokens), tuple(d.logprobs), d.finish, 0) for d in drafts]
    assert largest_gap(load_text_model(tiny_settings(folder)), requests, samples) < 1e-4


def test_it_gives_the_log_probs_of_plain_transformers(model):
    """In a process of its own, as Triton reads its mode when it is imported."""
    code = f"import runpy, sys; runpy.run_path({__file__!r})['interpreted'](sys.argv[1])"
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code, model], env=os.environ | variables, check=True)


@pytest.mark.parametrize(("capability", "shared_kb"), [(86, 99), (90, 227)])
@pytest.mark.parametrize(("repeats", "dim"), [(2, 128), (4, 256)])
def test_it_compiles_within_a_gpus_shared_memory(capability, shared_kb, repeats, dim):
    import triton
    from triton.backends.compiler import GPUTarget

    from patchgym.sampling.attention import CUDA_KEYS, CUDA_ROWS
    from patchgym.sampling.cuda_kernel import kernel

    sizes = [8, repeats, dim, dim, CUDA_ROWS, CUDA_KEYS]
    kinds = ["*bf16"] * 3 + ["*i32"] * 3 + ["fp32"] + ["constexpr"] * len(sizes)
    signature = dict(zip(kernel.arg_names, kinds, strict=True))
    source = triton.compiler.ASTSource(
        kernel, signature, dict(zip(kernel.arg_names[7:], sizes, strict=True))
    )
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_stages": 2})
    assert compiled.asm["cubin"] and compiled.metadata.shared <= shared_kb * 1024

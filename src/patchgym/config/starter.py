"""The recipe that `patchgym init` writes."""

from collections.abc import Sequence

_HEAD = """\
# For {machine}. Make tasks, then train:
#   patchgym tasks make path/to/repo --out tasks.jsonl
#   {launcher} train {path} --out runs/first
# Add --dry-run to check the recipe, or --set train.steps=5 to change a key for one run.
"""

_CPU = """
[model]
name = "bundled"  # SmolLM2-135M-Instruct, with an adapter that already repairs small bugs

[tasks]
path = "tasks.jsonl"
hint = "none"

[agent]
name = "repair"  # runs the tests, finds suspects, and tries short edits, as `fix` does
tries = 2
naturalness = 0.9  # `fix` also asks the base model which edit reads best

[sampling]
max_tokens = 64

# SFT on the trusted fixes. RL needs some successes to learn from.
[warm_start]
steps = 10
optimizer = { learning_rate = 2e-4, warmup_steps = 2 }

[train]
steps = 10
batch_size = 6  # tasks in a step
group_size = 8  # episodes for each task
refills = 1  # draw new tasks in place of groups whose rewards were all equal

[optimizer]
learning_rate = 5e-5

[learner]
micro_batch_tokens = 1024  # less needs less memory

[eval]
temperature = 0
"""

_GPU = """
[model]
name = "{model}"
device = "cuda"
lora.enabled = {lora}  # false trains every weight

[tasks]
path = "tasks.jsonl"
hint = "function"  # none, file, function or line

[agent]
name = "tool"

[chat]
thinking = false

[sampler]
{sampler}

[rollout]
concurrency = 64  # a whole step

[learner]
micro_batch_tokens = {context}
mesh = {{ shard = {ranks} }}  # one rank for each GPU

[budgets]
context = {context}  # the longest call; less needs less memory

# SFT on the trusted fixes. RL needs some successes to learn from.
[warm_start]
steps = {warm_steps}

[train]
steps = 200
batch_size = 8  # tasks in a step
group_size = 8  # episodes for each task
refills = 2  # draw new tasks in place of groups whose rewards were all equal

[optimizer]
learning_rate = {rate}

[eval]
every = 20
limit = 200
"""

# The least GiB of a GPU, the model, and its context. Cards report a little under their label.
_ADAPTED = (
    (75, "Qwen/Qwen3-4B", 32768),
    (38, "Qwen/Qwen3-1.7B", 32768),
    (21, "Qwen/Qwen3-0.6B", 32768),
    (0, "Qwen/Qwen3-0.6B", 8192),
)


def starter_recipe(gpus: Sequence[float], path: str, has_vllm: bool = False) -> str:
    """For a machine whose GPUs have this many GiB each. `path` is how a shell names the file."""
    if not gpus:
        return _HEAD.format(machine="a CPU", launcher="patchgym", path=path) + _CPU
    ranks, memory = len(gpus), min(gpus)
    torchrun = f"torchrun --standalone --nproc-per-node {ranks} -m patchgym"
    head = _HEAD.format(
        machine=f"{ranks} GPU{'s' * (ranks > 1)} of {memory:.0f} GiB",
        launcher=torchrun if ranks > 1 else "patchgym",
        path=path,
    )
    model, context = next(row[1:] for row in _ADAPTED if memory >= row[0])
    chosen = {"model": model, "lora": "true", "warm_steps": 40, "rate": "2e-5"}
    if large := ranks >= 8 and memory >= 75:
        chosen = {"model": "Qwen/Qwen3.5-9B", "lora": "false", "warm_steps": 0, "rate": "1e-6"}
    sampler = (
        'name = "auto"  # vLLM after `patchgym install-vllm`, and else the slower embedded one'
    )
    if large or has_vllm:
        advice = "" if has_vllm else "  # first run: patchgym install-vllm"
        sampler = f'name = "vllm"{advice}\nreplicas = {ranks}\ncontext = {context}'
    return head + _GPU.format(sampler=sampler, context=context, ranks=ranks, **chosen)

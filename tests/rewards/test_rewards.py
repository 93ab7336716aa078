import pytest

from patchgym import Call, Episode, FaultError, Task
from patchgym.chat.messages import assistant, user
from patchgym.rewards.scoring import RewardChoice, Scorer

TASK = Task(id="t", kind="prompt", statement="Q", messages=(user("Q"),), columns={"level": 2})


async def rewards(texts, *, thinking="", **choice):
    """With one token for each character."""
    reply = assistant() | {"reasoning_content": thinking}
    calls = [
        Call(prompt_ids=(), sampled_ids=(0,) * len(thinking + t), turn=(reply,)) for t in texts
    ]
    episodes = [Episode(id="e", task_id="t", calls=(call,)) for call in calls]
    scorer = Scorer([RewardChoice(**{"name": "mine"} | choice)])
    return [grade.reward for grade in await scorer.score(TASK, texts, episodes)]


async def test_the_length_penalty_counts_thinking_too():
    texts = ["a" * size for size in (0, 10, 15, 20, 99)]
    assert await rewards(texts, name="length", free_tokens=10) == [0, 0, -0.5, -1, -1]
    assert await rewards([""], thinking="a" * 15, name="length", free_tokens=10) == [-0.5]


async def test_only_real_steps_earn_the_reasoning_bonus():
    steps = "1. Tom has 3 apples\n\n2. He buys 4 more\n3 + 4 = 7\n"
    empty = ["\n" * 50, " \n\t\n.\n---\n", "Step 1:\nStep 2:\nStep 3:", "#### 1 2 3"]
    assert await rewards(empty, name="reasoning") == [0] * 4
    repeated = "".join(f"Step {n}: I think hard\n" for n in range(9))
    assert await rewards([repeated, steps, steps * 2], name="reasoning") == [1 / 3, 1, 1]
    assert await rewards(["7"], thinking=steps, name="reasoning") == [1]


@pytest.mark.parametrize(
    "function",
    [
        lambda texts: [len(text) for text in texts],
        lambda texts, **columns: [len(text) * columns["level"][0] / 2 for text in texts],
        lambda prompts, completions, **columns: [len(text) for text in completions],
        lambda level, *, completions: [len(text) * level[0] / 2 for text in completions],
        lambda **columns: map(len, columns["completions"]),
        lambda completion_ids, **columns: [sum(n == 0 for n in ids) for ids in completion_ids],
        lambda completions, **columns: [len(each[0]["content"]) for each in completions],
        lambda prompts, completions: [
            len(prompt[-1]["content"] * len(each[0]["content"]))
            for prompt, each in zip(prompts, completions, strict=True)
        ],
        lambda completions: [len(text) or None for text in completions],
    ],
)
async def test_functions_written_for_trl_work(function):
    assert await rewards(["", "abc"], function=function, weight=2) == [0, 6]


@pytest.mark.parametrize("judge", [lambda text: text + 1, lambda text: text[0] == "a"])
async def test_a_reward_that_raises_is_a_fault_and_no_reward(judge):
    with pytest.raises(FaultError, match=r"the reward mine raised (Type|Index)Error"):
        await rewards(["", "a"], function=lambda completions: list(map(judge, completions)))

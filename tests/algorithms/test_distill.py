import pytest
import torch
import transformers
from support.tiny_models import tiny_model
from support.training import prompt_recipe, train_metrics

from patchgym import InputError, TrainingConfig, load_recipe, train, train_recipe
from patchgym.algorithms.base import Policy, TrainSettings
from patchgym.algorithms.distill import Distill
from patchgym.algorithms.grpo import Grpo
from patchgym.evaluation.gate import gate_run
from patchgym.evaluation.lineage import lineage
from patchgym.learner.terms import Outputs
from patchgym.records import Call, Episode, Grade, Outcome, Task
from patchgym.rollout.groups import Group

TEACHER = torch.tensor([0.5, 0.3, 0.2]).log()
TOKENS = [0] * 2 + [1] * 3 + [2] * 5  # in the student's own proportions


def gradient(algorithm, rewards):
    """At the student's logits, from one group whose episodes are one token each."""
    logits = torch.tensor([0.2, 0.3, 0.5]).log().requires_grad_()
    logprobs = logits.log_softmax(0)
    calls = [
        Call(prompt_ids=(0,), sampled_ids=(t,), logprobs=(logprobs[t].item(),)) for t in TOKENS
    ]
    episodes = [Episode(id="e", task_id="t", calls=(call,)) for call in calls]
    outcomes = [Outcome(episode=each, grade=Grade(reward=0, reason="scored")) for each in episodes]
    group = Group(Task(id="t"), outcomes, [None] * 10, rewards, algorithm.advantages(rewards))

    def under(scores):
        return lambda rows: [Outputs(scores[row.targets], scores[:1]) for row in rows]

    terms = algorithm.terms([group], Policy(None, None, None, under(TEACHER)))
    sum(term.loss(under(logprobs)(term.rows))[0] for term in terms).backward()
    return logits.grad


def test_the_gradient_is_that_of_the_exact_kl_and_adds_to_that_of_the_reward():
    logits = torch.tensor([0.2, 0.3, 0.5]).log().requires_grad_()
    (logits.softmax(0) * (logits.log_softmax(0) - TEACHER)).sum().backward()
    distill = Distill(Distill.Settings(teacher="any", weight=2, reward_weight=0.5), TrainSettings())
    torch.testing.assert_close(gradient(distill, [0.0] * 10), 2 * logits.grad)
    rewards = [float(token == 1) for token in TOKENS]
    both = 2 * logits.grad + 0.5 * gradient(Grpo(), rewards)
    torch.testing.assert_close(gradient(distill, rewards), both)


def recipe(folder, model, teacher, changes=None):
    table = {"algorithm": "distill", "distill.teacher": str(teacher), "rewards": []}
    return load_recipe(prompt_recipe(folder, model, table | (changes or {})))


def test_a_student_comes_closer_to_its_teacher_without_any_reward(tmp_path, model):
    teacher = tiny_model(tmp_path / "teacher", seed=1, hidden_size=64)
    changes = {"train.steps": 12, "train.batch_size": 8, "train.group_size": 8}
    changes |= {"data.eval_fraction": 0.3, "eval.samples": 32, "sampling.max_tokens": 2}
    result = train_recipe(recipe(tmp_path, model, teacher, changes), tmp_path / "run")
    assert result.scores["step 12"]["loss"] < 0.8 * result.scores["start"]["loss"]
    assert train_metrics(result.run_path)[0]["teacher_kl"] > 0
    assert all(check.passed for check in gate_run(result.run_path))
    assert str(teacher) in lineage([str(result.run_path)], [])["origins"]


def test_a_model_has_nothing_to_learn_from_itself_even_in_groups_of_one(tmp_path, model):
    changes = {"train.steps": 1, "train.group_size": 1}
    result = train_recipe(recipe(tmp_path, model, model, changes), tmp_path / "run")
    assert train_metrics(result.run_path)[0]["teacher_kl"] == pytest.approx(0, abs=1e-5)


def test_another_vocabulary_is_refused(tmp_path, model):
    teacher = tiny_model(tmp_path / "teacher")
    spelled = (teacher / "tokenizer.json").read_text().replace("<|im_start|>", "<|begin|>")
    (teacher / "tokenizer.json").write_text(spelled)
    assert "<|begin|>" in transformers.AutoTokenizer.from_pretrained(teacher).get_vocab()
    with pytest.raises(InputError, match=r"another vocabulary.*'<\|im_start\|>' is id 257"):
        train_recipe(recipe(tmp_path, model, teacher), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.full
def test_smollm2_360m_teaches_135m(tmp_path):
    things = (
        "cat river piano volcano bicycle library comet honey glacier violin desert magnet oak "
        "bridge whale candle rainbow compass spider harbour tulip telescope island drum owl "
        "lantern canyon pepper anchor meadow robot pearl tunnel falcon ladder cactus mirror "
        "lemon castle kite "
    )
    rows = [{"prompt": f"Describe a {thing} in one sentence."} for thing in things.split()]
    name = "HuggingFaceTB/SmolLM2-{}-Instruct".format
    config = TrainingConfig(
        model_name=name("135M"),
        output_dir=str(tmp_path),
        num_train_epochs=4,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        warmup_steps=0,
        max_new_tokens=16,
        temperature=1.0,
        top_p=1.0,
    )
    settings = {"distill.teacher": name("360M"), "train.group_size": 4, "eval.samples": 4}
    scores = train("distill", rows[:24], config, eval_data=rows[24:], settings=settings).scores
    print("held-out KL to the teacher:", scores)
    assert scores["step 12"]["loss"] < scores["start"]["loss"]

"""Training and evaluation in a few lines of Python."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

from transformers import set_seed

from patchgym.algorithms.base import Algorithm
from patchgym.config.recipe import Recipe, algorithm_named
from patchgym.config.training_config import TrainingConfig, check_effects, recipe_of
from patchgym.data.files import canonical_split
from patchgym.data.tasks import GSM8K, HELD_OUT_SPLITS, held_out_split
from patchgym.distributed.ranks import is_follower, rank_count
from patchgym.errors import InputError, import_extra
from patchgym.evaluation.scoring import score_outcomes
from patchgym.files import scratch_folder
from patchgym.learner.learner import Learner
from patchgym.learner.settings import LearnerSettings
from patchgym.models.hardware import apply_hardware, resolve_hardware
from patchgym.models.locating import as_saved
from patchgym.rollout.setup import load_chat, open_actor, open_runner
from patchgym.runs.folder import RunFolder
from patchgym.stopping import run_to_end
from patchgym.training import held_out
from patchgym.training.display import summary
from patchgym.training.inputs import open_tasks
from patchgym.training.launch import train_recipe
from patchgym.training.rows import describe_rows
from patchgym.training.run import TrainResult

log = logging.getLogger(__name__)

Data = str | Path | Iterable[Mapping[str, Any]] | Mapping[str, Any]
RewardFunction = str | Path | Callable[..., Any]
Reward = RewardFunction | tuple[RewardFunction, float] | Mapping[str, Any]

_runs_with_ranks = count()


def train(
    algorithm: str | type[Algorithm],
    data: Data,
    config: TrainingConfig | None = None,
    *,
    eval_data: Data | None = None,
    rewards: Reward | Sequence[Reward] = (),
    columns: Mapping[str, str] | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
) -> TrainResult:
    """Train with "sft", "dpo", "reward", "ppo", "grpo" or a plugin, into `config.output_dir`.

    `data` is a list of dicts, a `datasets` object, a file, a hub name or "gsm8k". A reward is a
    function, a built-in's name or a reward model's folder; any of these with a weight, as a pair;
    or a recipe's `[[rewards]]` table. `settings` sets any key of the recipe, such as
    `{"train.group_size": 4}`.

    Under torchrun this returns on rank 0 alone. The other ranks work for it, and then exit.
    """
    config = _checked(config)
    sources = _source(data, ["train"]) | _source(eval_data, HELD_OUT_SPLITS, "eval_")
    recipe = _recipe(algorithm, config, rewards, columns, sources | dict(settings or {}))
    out = Path(config.output_dir).expanduser()
    if not is_follower():
        _show_progress()
        check_effects(config, recipe)
        if RunFolder.exists(out) and not resume:
            raise InputError(f"{out} already holds a run; pass resume=True, or another output_dir")
    if rank_count() > 1 and next(_runs_with_ranks):
        raise InputError("the other ranks left after the first run; start each by its own torchrun")
    return train_recipe(recipe, out, resume=resume)


def evaluate(
    algorithm: str | type[Algorithm],
    data: Data,
    config: TrainingConfig | None = None,
    *,
    model: str | Path | None = None,
    rewards: Reward | Sequence[Reward] = (),
    columns: Mapping[str, str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Score `model`, or else `config.model_name`, as that method's runs do.

    Of data with splits, it takes `validation` or else `test`.
    """
    config = _checked(config)
    more: dict[str, Any] = _source(data, HELD_OUT_SPLITS) | {
        "eval.temperature": config.temperature,
        # These three are for training, and none takes place.
        "sampling.temperature": 1.0,
        "sampling.top_p": 1.0,
        "model.lora.dropout": 0.0,
    }
    if "data.rows" not in more and "data.split" not in (settings or {}):
        more["data.split"] = held_out_split(more["data.path"])
    if model:
        more |= {"model.name": str(model), "model.revision": None}
    recipe = _recipe(algorithm, config, rewards, columns, more | dict(settings or {}))
    _show_progress()
    log.info("evaluating %s", recipe.model.name)
    return run_to_end(_evaluate(recipe))


async def _evaluate(recipe: Recipe) -> dict[str, Any]:
    model = apply_hardware(as_saved(recipe.model), recipe.deterministic)
    chat = load_chat(model, recipe.chat, for_text=not recipe.has_episodes)
    with scratch_folder() as scratch:
        rows = open_tasks(recipe, chat, scratch)
        log.info("%s", describe_rows(recipe, chat, rows))
        tasks = list(islice(rows, recipe.eval.limit or None))
    if recipe.is_rl:
        if not recipe.rewards:
            raise InputError("there is nothing to score the replies by; pass rewards")
        async with (
            open_runner(recipe) as runner,
            open_actor(model, recipe.sampler, recipe, recipe.deterministic) as actor,
        ):
            played = await held_out.play(tasks, recipe, runner, actor)
        return score_outcomes(outcome for _, outcome in played)

    algorithm = recipe.build_algorithm()
    alone = LearnerSettings(micro_batch_tokens=recipe.learner.micro_batch_tokens)
    learner = Learner(model, alone, seed=recipe.seed, head=algorithm.head)
    if algorithm.needs_reference:
        learner.freeze_reference()
    values = held_out.measure(tasks, recipe, learner, chat)
    return {name: values[name] for name in algorithm.scores or values}


def setup_training_environment(config: TrainingConfig) -> Path:
    """Make the output folder, seed Python, NumPy and torch, and switch on progress messages.

    `train` needs none of this. It is for your own code around it.
    """
    if config.use_wandb:
        import_extra("wandb", "wandb")
    folder = Path(config.output_dir).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {folder}: {error.strerror}; change output_dir") from None
    set_seed(config.seed % 2**32)
    _show_progress()
    return folder


def print_training_summary(algorithm: str, data: Data, config: TrainingConfig) -> None:
    """Print what every run starts with."""
    rewards = ["accuracy"] if algorithm_named(algorithm).takes == "rollouts" else []  # not shown
    recipe = _recipe(algorithm, config, rewards, None, _source(data, ["train"]))
    recipe = recipe.model_copy(update={"model": resolve_hardware(recipe.model)})
    print(summary(recipe, config.output_dir, None))


def _checked(config: object) -> TrainingConfig:
    if config is None or isinstance(config, TrainingConfig):
        return config or TrainingConfig()
    raise InputError(f"config is a {type(config).__name__}; pass a patchgym.TrainingConfig")


def _recipe(
    algorithm: str | type[Algorithm],
    config: TrainingConfig,
    rewards: Reward | Sequence[Reward],
    columns: Mapping[str, str] | None,
    more: Mapping[str, Any],
) -> Recipe:
    if isinstance(algorithm, type):
        algorithm = f"{algorithm.__module__}:{algorithm.__qualname__}"
    algorithm, tables = str(algorithm), [_reward(each) for each in _listed(rewards)]
    kind = algorithm_named(algorithm)
    if kind.takes == "rollouts" and not tables and "rewards" not in more:
        if "data.preset" in more:
            tables = [_reward("accuracy")]
        elif kind.needs_rewards:
            raise InputError(f'{algorithm} needs a reward; pass rewards=function or "accuracy"')
    given = {"data.columns": dict(columns or {}), "rewards": tables}
    return recipe_of(config, algorithm, given | dict(more))


def _source(data: Any, splits: Sequence[str], prefix: str = "") -> dict[str, Any]:
    """The recipe's keys for `data`, or for the first of `splits` that it has."""
    path, rows = f"data.{prefix}path", f"data.{prefix}rows"
    if data is None and prefix:
        return {}
    if isinstance(data, str) and data.lower() in ("gsm8k", "openai/gsm8k", GSM8K):
        return {path: GSM8K, "data.preset": "gsm8k"}
    if isinstance(data, str | os.PathLike):
        return {path: os.fspath(data)}
    if isinstance(data, Mapping):  # a DatasetDict
        named = {canonical_split(str(name)): rows for name, rows in reversed([*data.items()])}
        data = next((named[split] for split in splits if split in named), None)
    elif hasattr(data, "iterrows"):  # a pandas DataFrame
        data = data.to_dict("records")
    if not isinstance(data, Iterable):
        raise InputError(
            f"{prefix}data must be a list of dicts, a Dataset, a file, a hub name, or a "
            f"DatasetDict with the split {' or '.join(splits)}"
        )
    return {path: "the data given in Python", rows: data}


def _listed(rewards: Any) -> list[Reward]:
    weighted = (
        isinstance(rewards, tuple) and len(rewards) == 2 and isinstance(rewards[1], int | float)
    )
    if rewards is None or (isinstance(rewards, list | tuple) and not weighted):
        return list(rewards or ())
    return [rewards]


def _reward(reward: Reward) -> dict[str, Any]:
    if isinstance(reward, Mapping):
        return dict(reward)
    function, weight = reward if isinstance(reward, tuple) else (reward, 1.0)
    named = isinstance(function, str) and (":" in function or "/" not in function)
    if named:
        return {"name": function, "weight": weight}
    if isinstance(function, str | os.PathLike):
        return {"name": "model", "path": os.fspath(function), "weight": weight}
    name = getattr(function, "__name__", type(function).__name__)
    return {"name": name, "function": function, "weight": weight}


def _show_progress() -> None:
    """Unless the caller has set the logger up."""
    root = logging.getLogger("patchgym")
    if root.level == logging.NOTSET:
        root.setLevel(logging.INFO)
    if not root.hasHandlers():
        root.addHandler(logging.StreamHandler())

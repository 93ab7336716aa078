"""TrainingConfig: a flat front to the recipe, for use from Python."""

import logging
import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from patchgym.config.recipe import Recipe, algorithm_named
from patchgym.errors import InputError
from patchgym.models.locating import saved_adapter
from patchgym.models.settings import in_a_list
from patchgym.overrides import apply_overrides
from patchgym.settings import Settings, explain

log = logging.getLogger(__name__)

PathText = Annotated[
    str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)
]

_SAMPLING = ("max_new_tokens", "temperature", "top_p")
_LORA = ("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules")


class TrainingConfig(Settings):
    """The usual settings of a run. Each is checked when it is set.

    One that is a key of the recipe as it stands is annotated with that key.
    """

    model_config = ConfigDict(frozen=False)

    model_name: Annotated[PathText, "model.name"] = "Qwen/Qwen3-0.6B"
    """A hub id, or the folder of a model, an adapter or a run."""
    model_revision: Annotated[str | None, "model.revision"] = None
    """The hub branch, tag or commit."""
    output_dir: PathText = "./output"
    """The run folder. The trained model is its `model/`."""
    num_train_epochs: Annotated[float, "train.epochs"] = Field(3, gt=0)
    """Passes over the data."""
    per_device_train_batch_size: int = Field(4, ge=1)
    """Rows that a device holds at once. A micro-batch has this many times `max_length` tokens."""
    gradient_accumulation_steps: int = Field(4, ge=1)
    """A step takes this many times the rows of all devices. In RL a row is a prompt."""
    learning_rate: Annotated[float, "optimizer.learning_rate"] = Field(5e-5, gt=0)
    """The peak learning rate."""
    warmup_steps: Annotated[int, "optimizer.warmup_steps"] = Field(100, ge=0)
    """Steps over which it rises to that peak."""
    logging_steps: Annotated[int, "logging.every"] = Field(10, ge=1)
    """Steps between points in TensorBoard and Weights & Biases."""
    save_steps: Annotated[int, "train.checkpoint_every"] = Field(500, ge=1)
    """Steps between checkpoints."""
    eval_steps: Annotated[int, "eval.every"] = Field(500, ge=1)
    """Steps between evaluations on `eval_data`."""
    max_new_tokens: Annotated[int, "sampling.max_tokens"] = Field(512, ge=1)
    """The longest completion that is sampled."""
    temperature: Annotated[float, "sampling.temperature"] = Field(0.7, ge=0)
    """For sampling, in RL and in evaluation."""
    top_p: Annotated[float | None, "sampling.top_p"] = Field(None, gt=0, le=1)
    """Unset, it is 0.9 in evaluation and 1 in RL, which refuses any other value."""
    use_fp16: bool | None = None
    """float16, with loss scaling. With neither flag set, the hardware's best precision is used."""
    use_bf16: bool | None = None
    """bfloat16. If a flag is false and none is true, float32 is used."""
    gradient_checkpointing: Annotated[bool, "model.gradient_checkpointing"] = True
    """Recompute layers in the backward pass, to save memory."""
    use_lora: Annotated[bool, "model.lora.enabled"] = True
    """Train an adapter. If false, every weight is trained."""
    lora_r: Annotated[int, "model.lora.rank"] = Field(16, ge=1)
    """The adapter's rank."""
    lora_alpha: Annotated[float, "model.lora.alpha"] = Field(32, gt=0)
    """The adapter's output is scaled by alpha / rank."""
    lora_dropout: Annotated[float | None, "model.lora.dropout"] = Field(None, ge=0, lt=1)
    """Unset, it is 0.05 for `sft` and `reward`, and 0 for the others, which refuse any other."""
    lora_target_modules: Annotated[list[str] | None, "model.lora.targets", in_a_list] = Field(
        ["q_proj", "v_proj"], min_length=1
    )
    """The layers to adapt, with their equivalents in the family. None is attention and MLP."""
    use_wandb: Annotated[bool, "logging.wandb"] = False
    """Log to Weights & Biases."""
    wandb_project: Annotated[str, "logging.wandb_project"] = "patchgym"
    """The project there."""
    use_tensorboard: Annotated[bool, "logging.tensorboard"] = True
    """Log to `tensorboard/` in the run folder."""
    seed: Annotated[int, "seed"] = 42
    """Every random choice derives from it."""
    max_length: Annotated[int, "data.max_length"] = Field(2048, ge=2)
    """Tokens in a row, prompt and completion together."""

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InputError(f"TrainingConfig: {explain(error)}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        checked = type(self)(**self.to_dict() | {name: value})
        super().__setattr__(name, getattr(checked, name))

    @model_validator(mode="after")
    def _one_precision(self) -> Self:
        if self.use_fp16 and self.use_bf16:
            raise ValueError("use_fp16 and use_bf16 are both true; choose one")
        return self

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump()


_KEYS = {
    name: key
    for name, field in TrainingConfig.model_fields.items()
    for key in field.metadata
    if isinstance(key, str)
}


def recipe_of(config: TrainingConfig, algorithm: str, more: Mapping[str, Any]) -> Recipe:
    """`more` has dotted keys of the recipe, and wins over the config."""
    table = {key: getattr(config, field) for field, key in _KEYS.items()}
    if config.top_p is None:
        table["sampling.top_p"] = 1.0
    if config.lora_dropout is None:
        table["model.lora.dropout"] = 0.05 if algorithm_named(algorithm).allows_dropout else 0.0
    rows, devices = config.per_device_train_batch_size, int(os.environ.get("WORLD_SIZE", 1))
    table |= {
        "algorithm": algorithm,
        "model.dtype": _dtype(config),
        "budgets.context": config.max_length,
        "budgets.tokens": config.max_length,
        "learner.micro_batch_tokens": rows * config.max_length,
        "train.batch_size": rows * config.gradient_accumulation_steps * devices,
        "eval.top_p": config.top_p or 0.9,
    }
    try:
        return Recipe.ready(apply_overrides(apply_overrides({}, table), more), algorithm)
    except InputError as error:
        message = str(error)
        for field, key in _KEYS.items():  # in the words that the caller used
            message = message if key in more else message.replace(f"{key}:", f"{field}:")
        raise InputError(message) from None


def check_effects(config: TrainingConfig, recipe: Recipe) -> None:
    """Refuse what this run would contradict. What it has no use for only gets a warning,
    so that one config can serve a chain of methods."""
    chosen = config.model_dump(exclude_defaults=True)
    data, saved = recipe.data, saved_adapter(recipe.model) if config.use_lora else {}
    for field, key in (("lora_r", "r"), ("lora_alpha", "lora_alpha")):
        if field in chosen and key in saved and chosen[field] != saved[key]:
            raise InputError(
                f"{field}: training continues the adapter in {config.model_name}, which has "
                f"{saved[key]}. Remove it, or start from the output of `patchgym export --merge`"
            )
    other_layers = set(config.lora_target_modules or ()) != set(saved.get("target_modules", ()))
    idle = [
        (not recipe.is_rl, f"{recipe.algorithm} samples nothing", _SAMPLING),
        (not config.use_lora, "use_lora is false", _LORA),
        (bool(saved) and other_layers, "the adapter keeps its layers", ["lora_target_modules"]),
        (not config.use_wandb, "use_wandb is false", ["wandb_project"]),
        (not (data.eval_path or data.eval_fraction), "there is no eval_data", ["eval_steps"]),
    ]
    for applies, why, fields in idle:
        if applies and (names := [field for field in fields if field in chosen]):
            log.warning("%s: no effect on this run, because %s", ", ".join(names), why)


def _dtype(config: TrainingConfig) -> str:
    if config.use_fp16 or config.use_bf16:
        return "float16" if config.use_fp16 else "bfloat16"
    return "auto" if config.use_fp16 is config.use_bf16 is None else "float32"

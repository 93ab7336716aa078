"""Remedies for failures that arise where the recipe's keys are not known."""

from collections.abc import Iterator
from contextlib import contextmanager

from patchgym.errors import FaultError, InputError, is_out_of_memory

_MEMORY = (
    "Memory ran out. Lower learner.micro_batch_tokens, sampler.cache_tokens, sampler.max_calls or "
    "budgets.context, or set model.gradient_checkpointing = true; --resume accepts these changes. "
    "A smaller model needs a new run"
)
_DIVERGED = (
    "The numbers have overflowed. Delete the newest checkpoint, whose weights may be the cause, "
    "and add --resume with a lower optimizer.learning_rate or a wider model.dtype"
)
_SAMPLER = "Check that the sampler runs and can be reached, then add --resume"


@contextmanager
def with_remedies() -> Iterator[None]:
    """Add a note. Causes are told by their words: those of ranks and samplers arrive as text."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(_MEMORY)
        elif "not finite" in str(error):
            error.add_note(_DIVERGED)
        elif isinstance(error, FaultError) and error.stage == "sampler":
            error.add_note(_SAMPLER)
        raise

"""How calls are sampled, and the limits of the embedded sampler."""

from pydantic import Field

from patchgym.settings import Settings

CPU_CACHE_TOKENS = 32768


class SamplingSettings(Settings):
    temperature: float = Field(default=1.0, ge=0)
    """0 is greedy."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Draw from the likeliest tokens that together have this probability."""
    max_tokens: int = Field(default=2048, ge=1)
    """The most tokens that one call may sample."""


class EmbeddedSettings(Settings):
    cache_tokens: int | None = Field(None, ge=2)
    """Tokens whose keys and values are kept. The longest call must fit. By default 32,768 on a
    CPU, and on a GPU what its free memory holds."""
    max_calls: int = Field(128, ge=1)
    """Calls that are sampled at once. Others wait their turn."""
    chunk_tokens: int = Field(1024, ge=1)
    """Tokens in one forward pass, which bounds the memory that long prompts need."""
    speculative_tokens: int = Field(8, ge=0)
    """The most tokens that are guessed from a call's prompt, and checked in one pass."""

"""Random weights in the shapes of published models, for a machine that can download nothing."""

import json
from pathlib import Path

import torch
import transformers

from tests.support.tiny_models import tiny_tokenizer

_COMMON = {"hidden_size": 1024, "tie_word_embeddings": True, "max_position_embeddings": 32768}
SHAPES = {
    "qwen3-0.6b": lambda: transformers.Qwen3Config(
        **_COMMON, vocab_size=151_936, num_hidden_layers=28, intermediate_size=3072,
        num_attention_heads=16, num_key_value_heads=8, head_dim=128,
    ),
    "qwen3.5-0.8b": lambda: transformers.Qwen3_5TextConfig(
        **_COMMON, vocab_size=248_320, num_hidden_layers=24, intermediate_size=3584,
        num_attention_heads=8, num_key_value_heads=2, head_dim=256,
        linear_num_key_heads=16, linear_num_value_heads=16,
        linear_key_head_dim=128, linear_value_head_dim=128,
    ),
}  # fmt: skip


def save_random_model(shape: str, folder: Path) -> Path:
    """Its tokenizer reads bytes, and writes every other id as a word, for rewards to differ."""
    config, tokenizer = SHAPES[shape](), tiny_tokenizer()
    config.eos_token_id = tokenizer.eos_token_id
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    saved = json.loads((path := folder / "tokenizer.json").read_text())
    saved["model"]["vocab"] |= {token["content"]: token["id"] for token in saved["added_tokens"]}
    saved["model"]["vocab"] |= {f"w{n:x}": n for n in range(len(tokenizer), config.vocab_size)}
    path.write_text(json.dumps(saved))
    return folder

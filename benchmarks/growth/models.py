"""Small models of the real classes, with random weights."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from patchgym.models.settings import ModelSettings

VOCABULARY = 257
_TEMPLATE = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"


def tiny(folder: Path) -> ModelSettings:
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **shape)
    return saved(folder, config)


def saved(folder: Path, config: Any) -> ModelSettings:
    """Save a model of this config, with a token for each byte and one that ends a turn."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # as initialised, a delta net forgets within a token or two
            weight.data.uniform_(-4, -1)
    model.save_pretrained(folder)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", chat_template=_TEMPLATE
    ).save_pretrained(folder)
    return ModelSettings(name=str(folder), dtype="float32", device="cpu", threads=1)

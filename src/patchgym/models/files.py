"""A model's files: plain errors for those that cannot be read, and the mode of those written."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
import transformers
from safetensors.torch import save_file
from torch import Tensor

from patchgym.errors import InputError, PatchgymError, is_out_of_memory


@contextmanager
def loading(name: object) -> Iterator[None]:
    """Keep transformers quiet, and turn its many kinds of failure into one plain error."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.logging.set_verbosity_error()
    try:
        yield
    except (PatchgymError, MemoryError):
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        if "custom code" in cause:
            remedy = "patchgym never runs code that comes with a model; choose another one"
        elif is_out_of_memory(error):
            remedy = "Choose a smaller model or model.dtype, or shard it over more devices"
        elif "couldn't connect" in cause:
            remedy = "Check model.name and the network, or name a local folder"
        elif str(name).startswith("/"):
            remedy = "Its files may be damaged or cut off; copy or export them again"
        else:
            remedy = (
                "Check model.name and model.revision, the network, and HF_TOKEN if the model "
                "is gated; or name a local folder"
            )
        raise InputError(f"cannot load {name}: {cause}. {remedy}") from error


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Others may read it as far as the umask allows."""
    path.touch()  # for its mode: safetensors puts a file of mode 0600 in its place
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)

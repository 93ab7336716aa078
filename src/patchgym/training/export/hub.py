"""Uploads an export to the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from patchgym.errors import InputError, describe
from patchgym.evaluation.lineage import TRAINED_IN

# Left from an earlier upload of another form, these would be loaded in place of the new weights.
_REPLACED = ["model*.safetensors*", "adapter_*", "config.json", "model.gguf", "Modelfile"]


def open_repository(name: str, *, public: bool) -> str:
    """Its whole name. The hub keeps the visibility of one that exists, so that must agree."""
    with _asking(f"open {name}", "Check the name, and set HF_TOKEN to a token that may write"):
        name = HfApi().create_repo(name, private=not public, exist_ok=True).repo_id
        is_public = not HfApi().model_info(name).private
    if is_public != public:
        state, remedy = ("public", "add") if is_public else ("private", "leave out")
        raise InputError(f"{name} exists and is {state}; {remedy} --public, or choose another name")
    return name


def upload(folder: Path, name: str) -> None:
    retry = f"hf upload {name} {folder} --exclude {TRAINED_IN}"
    with _asking(f"upload to {name}", f"The export itself is whole; try again with `{retry}`"):
        HfApi().upload_folder(
            repo_id=name,
            folder_path=folder,
            ignore_patterns=[TRAINED_IN],
            delete_patterns=_REPLACED,
        )


@contextmanager
def _asking(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = describe(error).splitlines()[0].rstrip(".")
        raise InputError(f"--push: cannot {doing}: {cause}. {remedy}") from error

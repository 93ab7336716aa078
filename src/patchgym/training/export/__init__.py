"""Takes a run's model out of patchgym: for transformers, peft, llama.cpp, Ollama and the hub."""

from patchgym.training.export.folder import export_run

__all__ = ["export_run"]

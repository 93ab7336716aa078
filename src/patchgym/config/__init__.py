"""The recipe, its flat front for Python, and the checks before a run."""

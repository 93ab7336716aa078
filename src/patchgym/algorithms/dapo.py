"""DAPO: clip-higher and a token-level loss, which `grpo` has too, with dynamic sampling and a
penalty for overlong replies."""

from patchgym.algorithms.grpo import Grpo


class Dapo(Grpo):
    table = "dapo"
    # The paper takes 1 from rewards of -1 or 1. Ours are 0 or 1.
    train_defaults = {"refills": 3, "cut_off_penalty": 0.5}
    defaults = {"dual_clip": None}

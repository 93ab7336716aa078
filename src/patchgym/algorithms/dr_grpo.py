"""Dr. GRPO: without the two divisions that favour long wrong answers and nearly flat groups."""

from patchgym.algorithms.grpo import Grpo


class DrGrpo(Grpo):
    table = "dr_grpo"
    train_defaults = {"advantage_scale": "none"}
    defaults = {"normalization": 1024, "clip_high": 0.2, "dual_clip": None}

"""Bugs with their fixes that no test has confirmed: lessons for SFT, and for nothing else."""

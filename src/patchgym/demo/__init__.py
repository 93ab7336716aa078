"""`patchgym demo`."""

"""Where the work runs: ranks under torchrun, and Ray."""

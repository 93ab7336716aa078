"""One file for each algorithm. None imports torch until it computes."""

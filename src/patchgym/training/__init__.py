"""The training loop, its sources of batches, and its records."""

"""The bugs that can be planted in Python. `finder` applies `operators` and `mistakes`."""

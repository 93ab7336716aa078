"""Python: pip and virtual environments, and pytest or unittest."""

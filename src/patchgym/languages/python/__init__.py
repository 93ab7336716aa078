"""Python: pip and virtual environments, libcst, and pytest or unittest."""

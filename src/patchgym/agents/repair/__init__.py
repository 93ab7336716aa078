"""Agents that need no hint: they run the visible tests, find suspects, and test small edits."""

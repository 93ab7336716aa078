"""Agent programs, and the model as an episode sees it."""

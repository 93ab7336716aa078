"""Tasks from the fixes in a git history."""

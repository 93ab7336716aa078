"""Reward functions, their sum, and advantages."""

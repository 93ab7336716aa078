"""Turns the rows of public datasets, and Harbor and flag folders, into tasks."""

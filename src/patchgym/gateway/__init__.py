"""Serves a model over the HTTP protocols that outside agents speak."""

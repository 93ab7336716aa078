"""Sampling through vLLM servers. Only `extension` imports vLLM, and it runs inside them."""

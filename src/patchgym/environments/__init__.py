"""Where tests run: source trees, the cache, the tools that build, and what comes of them."""

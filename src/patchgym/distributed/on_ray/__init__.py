"""Ray places the ranks, samplers and episode workers, and carries what passes between them."""

"""The graph's side of training on a replica's own parameters."""

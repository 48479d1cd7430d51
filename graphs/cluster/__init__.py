"""A Ray cluster on this machine, for one graph: quick to start, and quiet when it is idle."""

"""The config, and the graph that it describes."""

"""mlxsmith as a source of weights: its trainer writes a file that names the adapter to serve."""

"""The weights actor, the version store and the adapter format."""

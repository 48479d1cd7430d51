"""The weights actor, the version store, and the formats of adapters and full weights."""

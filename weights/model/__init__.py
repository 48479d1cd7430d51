"""The base model: where its files are, and what every part must know about it."""

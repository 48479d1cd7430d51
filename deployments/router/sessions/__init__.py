"""Conversations of several turns, kept as exact tokens. `history.py` is the place to start."""

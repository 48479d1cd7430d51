"""Conversations of several turns, kept as exact tokens."""

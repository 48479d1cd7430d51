"""Checks what a caller sent, tokenizes it, and makes requests of it."""

"""Decides which request runs next, and on which replica."""

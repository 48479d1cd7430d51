"""Trainers that deliver weights without calling `publish`. Each has a package of its own."""

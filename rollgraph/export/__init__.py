"""Turns a trainer's model or folder into what `publish` sends."""

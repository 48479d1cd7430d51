"""Checks published weights against the base model."""

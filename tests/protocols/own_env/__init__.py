"""Clients that need older libraries than the other tests have. They run in `.venv-clients`."""

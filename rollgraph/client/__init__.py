"""The Python client, and the ways to get one: `connect` and `start`."""

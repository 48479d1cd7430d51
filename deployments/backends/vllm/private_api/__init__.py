"""What we use of vLLM beyond its public API."""

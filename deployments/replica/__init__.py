"""The Serve wrapper round a backend: versions, text and stop strings, and reports."""

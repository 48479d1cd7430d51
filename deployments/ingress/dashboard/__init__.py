"""For operators: the status, Prometheus's metrics and the live page."""

"""The router: tokenizing, the queue, placement and continuation."""

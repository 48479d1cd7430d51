"""What the client and the graph agree on: messages, options, limits and tensor formats."""

"""How each family of models writes reasoning and tool calls: to read them, and to force them."""

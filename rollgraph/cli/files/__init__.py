"""The files of `rollgraph generate`: prompts in, rollouts out."""

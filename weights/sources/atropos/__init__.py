"""Atropos as a source of weights: its trainer broadcasts LoRA tensors in a process group."""

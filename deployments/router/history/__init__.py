"""The record of a run. The router keeps it in memory, and the weights actor keeps a copy on disk.

Read `recorder.py` first. Only `rollouts.py` handles the text of prompts and replies.
"""

"""The housekeeping of a process: its log, its imports, its children and its forks."""

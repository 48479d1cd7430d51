"""The stored versions: which exist, which are held, and their files under `state_dir`."""

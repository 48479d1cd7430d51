"""The record of a run on disk. The router makes it, but may be on a node that lacks `state_dir`."""

"""HTTP. Each protocol translates to and from rollgraph's types, and samples by `common/call.py`."""

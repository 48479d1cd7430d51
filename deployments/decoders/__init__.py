"""The reasoning decoders, after optillm's. The rest of the graph knows only `protocol.Decoder`.

On the router, `planning.py` makes a decoder of a request's options. On a replica, `driver.py` runs
it. `entropy_decoding` changes each draw, so it is in the torch backend's sampler instead.
"""

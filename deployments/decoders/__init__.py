"""Reasoning decoders. The router plans one (`planning.py`), and a replica runs it (`driver.py`).

`entropy_decoding` changes each draw, so it is in the torch backend's sampler instead.
"""

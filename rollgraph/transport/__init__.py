"""Carries calls between processes, over Ray Serve's handles or over HTTP."""

"""The log of the graph's own processes."""

import logging


def get_logger() -> logging.Logger:
    """Prints to standard error, which Ray passes on to whoever runs `serve run`."""
    logger = logging.getLogger("rollgraph.graph")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s rollgraph: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    return logger

"""The log of the graph's own processes."""

import logging
import os

LOG_FILE = "ROLLGRAPH_LOG_FILE"  # a local graph's processes also append their records to this file
FORMAT = "%(levelname)s %(asctime)s rollgraph: %(message)s"


class _FirstLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return super().format(record).partition("\n")[0]


def get_logger() -> logging.Logger:
    """Prints to standard error, which Ray passes on to whoever runs `serve run`."""
    logger = logging.getLogger("rollgraph.graph")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(FORMAT))
        logger.addHandler(handler)
        if path := os.environ.get(LOG_FILE):
            to_file = logging.FileHandler(path, encoding="utf-8", errors="replace")
            to_file.setFormatter(_FirstLine(FORMAT))
            logger.addHandler(to_file)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    return logger

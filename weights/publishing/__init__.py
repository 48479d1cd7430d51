"""Makes versions of what trainers send. Read `publisher.py` first."""

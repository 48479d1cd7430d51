"""What runs beside the trainer's model: batches, ratios, and the judge of `verify`."""

"""The attached replicas: their pools, their health and their weights."""

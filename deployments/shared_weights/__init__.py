"""Training on a replica's own parameters: `step` runs in the router, and `lender` in the replica.

The trainer's side is `rollgraph.shared_weights`.
"""

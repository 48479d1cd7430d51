"""`rollgraph check`: runs each installed backend on random models, with no Ray and no network.

Start reading at `plan.py`. The first process only starts others, and never loads torch.
"""

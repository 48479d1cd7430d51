"""Full weights on disk: a folder with a file for each tensor.

A file is named after its contents, so a new folder links to the tensors that have not changed. A
*patched* folder links to an earlier form of a tensor too, and to the changes of each step since.
So no folder depends on another. transformers opens only a folder that is not patched.
"""

"""Converts Python values and tensors to and from the core's state tree.

`encode` and `decode` import PyTorch only when they meet a value that needs it.
"""

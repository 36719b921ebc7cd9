"""The model's heavy operations, each with a plain PyTorch reference and faster implementations.

`operations.py` lists them, `select.py` checks an implementation against its reference, and `autotune.py` times them.
"""

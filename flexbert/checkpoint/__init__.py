"""Checkpoints: their format, the folders that hold them, and where a run starts from."""

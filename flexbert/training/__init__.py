"""The training loop. `trainer.py` holds the whole step."""

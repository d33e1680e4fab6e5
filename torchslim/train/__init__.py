"""Fine-tuning. `trainer.py` has the loop."""

"""Fine-tuning and evaluation. `settings` lists their flags without importing torch."""

"""Scoring and prediction, and the task that says what a model's outputs mean."""

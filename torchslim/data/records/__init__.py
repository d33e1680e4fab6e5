"""Datasets stored as TFRecords."""

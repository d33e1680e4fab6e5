"""Builds TFRecords from images."""

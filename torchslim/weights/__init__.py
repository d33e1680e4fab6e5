"""Moves variables between files and modules."""

"""Typed settings, from which the commands make their flags. Nothing here imports torch."""

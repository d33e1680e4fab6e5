"""Faster forms of a net, derived from the one module by passes and tested against it."""

"""From an image's bytes to a net's input."""

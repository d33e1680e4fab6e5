"""Turns TensorFlow graphs into PyTorch modules, and back. Only Keras files need TensorFlow."""

"""Frozen graphs, SavedModels, TFLite and ONNX, and the comparison with TensorFlow.

The only code that imports TensorFlow. `settings` lists the flags without importing it, or torch.
"""

"""slim's nets as PyTorch modules. `registry` lists them without importing torch."""

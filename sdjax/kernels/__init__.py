"""Pallas kernels, as JAX functions that can be differentiated in both modes. `ops/stand_ins.py` gives them ops."""

"""Pallas kernels, for ops that `jax.lax` cannot express. No op needs one yet."""

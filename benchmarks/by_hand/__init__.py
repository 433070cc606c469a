"""The imported models as one would write them in JAX: jitted, with their weights as arguments."""

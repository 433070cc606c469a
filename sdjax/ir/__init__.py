"""The graph as plain data: values, nodes, types and errors. Imports NumPy, never JAX."""

"""Graphs and tensors as HTML and SVG."""

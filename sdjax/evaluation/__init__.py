"""Metrics over labels and predictions. There are none yet."""

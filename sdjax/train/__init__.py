"""Training: its configuration, the jitted step, and the loop around it."""

from sdjax.train.config import TrainingConfig

__all__ = ["TrainingConfig"]

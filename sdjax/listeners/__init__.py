"""Watching and steering training: the listener protocol, what it reports, and the built-in listeners."""

from sdjax.listeners.protocol import (
    At,
    BaseListener,
    Listener,
    ListenerResponse,
    ListenerVariables,
    OpContext,
    Operation,
)
from sdjax.listeners.records import History, Loss, LossCurve
from sdjax.listeners.score import ScoreListener

__all__ = [
    "At",
    "BaseListener",
    "History",
    "Listener",
    "ListenerResponse",
    "ListenerVariables",
    "Loss",
    "LossCurve",
    "OpContext",
    "Operation",
    "ScoreListener",
]

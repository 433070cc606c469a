"""Watching and steering training: the listener protocol, what it reports, and the built-in listeners."""

from sdjax.listeners.checkpoint import Checkpoint, CheckpointListener
from sdjax.listeners.early_stopping import EarlyStoppingListener
from sdjax.listeners.evaluating import BaseEvaluationListener, HistoryListener, ListenerEvaluations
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
    "BaseEvaluationListener",
    "BaseListener",
    "Checkpoint",
    "CheckpointListener",
    "EarlyStoppingListener",
    "History",
    "HistoryListener",
    "Listener",
    "ListenerEvaluations",
    "ListenerResponse",
    "ListenerVariables",
    "Loss",
    "LossCurve",
    "OpContext",
    "Operation",
    "ScoreListener",
]

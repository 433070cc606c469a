"""An evaluation from its description. No name in one leads beyond this table."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from sdjax.evaluation.calibration import EvaluationCalibration
from sdjax.evaluation.classification import Evaluation, EvaluationBinary
from sdjax.evaluation.record import EvaluationRecord
from sdjax.evaluation.regression import RegressionEvaluation
from sdjax.evaluation.roc import ROC, ROCBinary, ROCMultiClass
from sdjax.evaluation.tally import Tally
from sdjax.ir.errors import ArgumentError, SdjaxError, did_you_mean

T = TypeVar("T")

_TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        Evaluation,
        EvaluationBinary,
        EvaluationCalibration,
        RegressionEvaluation,
        ROC,
        ROCBinary,
        ROCMultiClass,
    )
}


def from_dict(description: Mapping[str, Any]) -> Any:
    """The evaluation or the record whose `to_dict()` this is."""
    name = type_name(description)
    try:
        if name != "EvaluationRecord":
            return _evaluation(description)
        return EvaluationRecord(
            {key: list(map(_evaluation, items)) for key, items in description["evaluations"].items()}
        )
    except SdjaxError:
        raise
    except (AttributeError, KeyError, MemoryError, OverflowError, TypeError, ValueError) as error:
        raise ArgumentError(f"the description of {name} is wrong: {error!r}") from None


def from_json(text: str | bytes, wanted: type[T]) -> T:
    try:
        description = json.loads(text)
    except (RecursionError, TypeError, ValueError) as error:
        raise ArgumentError(f"this is not the JSON of an evaluation: {error}") from None
    result = from_dict(description)
    if not isinstance(result, wanted):
        raise ArgumentError(f"this is the JSON of a {type(result).__name__}, not of a {wanted.__name__}.")
    return result


def type_name(description: Any) -> str:
    name = description.get("type") if isinstance(description, Mapping) else None
    if not isinstance(name, str):
        raise ArgumentError(f"a description is a dict with a 'type', not {reprlib.repr(description)}.")
    return name


def _evaluation(description: Mapping[str, Any]) -> Tally:
    name = type_name(description)
    if name not in _TYPES:
        raise ArgumentError(f"{name!r} is no evaluation that can be stored.{did_you_mean(name, _TYPES)}")
    evaluation = _TYPES[name](**{key: value for key, value in description.items() if key not in ("type", "state")})
    if "state" in description:
        evaluation._restore(description["state"])
    return evaluation

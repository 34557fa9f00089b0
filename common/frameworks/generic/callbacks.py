"""The counters of Keras's and MindSpore's callbacks, whose stock classes use the same names."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from common.errors import UserError
from common.report import log

FILE = "counters.json"
PATIENCE = ("wait", "cooldown_counter", "stopped_epoch")
COUNTERS = ("best", "best_epoch", "_ema_weights_in_model", *PATIENCE)  # the third is SwapEMAWeights'
LIBRARIES = ("keras", "mindspore")


def by_name(callbacks: Sequence[Any]) -> dict[str, Any]:
    kinds = [type(callback).__name__ for callback in callbacks]
    return {f"{kind}.{kinds[:at].count(kind)}": callbacks[at] for at, kind in enumerate(kinds)}


def counters_of(callback: Any) -> dict[str, Any]:
    counters = {key: getattr(callback, key) for key in COUNTERS if hasattr(callback, key)}
    return {**counters, "state_dict": callback.state_dict()} if hasattr(callback, "state_dict") else counters


def set_counters(callback: Any, counters: Mapping[str, Any]) -> None:
    for key, value in counters.items():
        if key == "state_dict":
            callback.load_state_dict(value)
        else:
            setattr(callback, key, value)


def renew_patience(counters: dict[str, Any]) -> None:
    counters.update({key: 0 for key in PATIENCE if key in counters})


def name_what_is_not_saved(callbacks: Sequence[Any]) -> None:
    """Before the first step. Nothing tells whether the attributes of the script's own class change training."""
    for callback in callbacks:
        kind = type(callback)
        try:
            as_json(counters_of(callback))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"cannot save the callback {kind.__name__} ({error}): store plain data."
            ) from None
        if kind.__module__.partition(".")[0] in LIBRARIES or hasattr(callback, "state_dict"):
            continue
        attributes = vars(callback).items()
        held = [name for name, each in attributes if isinstance(each, (Number, list, dict, np.ndarray))]
        if names := [name for name in held if name not in (*COUNTERS, "params", "best_weights")]:
            log.warning(
                f"{', '.join(names)} of the callback {kind.__name__} is not saved. If it changes as the model "
                "trains, give the callback state_dict and load_state_dict."
            )


def as_json(value: Any) -> str:
    def as_list(item: Any) -> Any:
        array = item.asnumpy() if hasattr(item, "asnumpy") else np.asarray(item)
        if array.dtype == object:
            raise TypeError(f"it holds a {type(item).__name__}")
        return array.tolist()

    return json.dumps(value, default=as_list)

"""Runs a model in onert. Only the child process imports this."""

from __future__ import annotations

from typing import Any

import numpy as np


class Onert:
    def __init__(self, path: str) -> None:
        self.path = path

    def call(self, signature: str | None, inputs: dict[Any, Any]) -> dict[Any, Any]:
        from onert import infer

        if signature is not None:
            raise ValueError("onert runs only the main graph")
        session = infer.session(self.path)  # A session keeps the first shapes that it sees.
        outputs = session.infer([inputs[place] for place in sorted(inputs)])
        return {place: np.array(each) for place, each in enumerate(outputs)}

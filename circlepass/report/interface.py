"""The types, scales and zero points that an app needs in order to call a model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from circlepass.ir import Model
from circlepass.ops.quantization import quant_params

HEADERS = "", "name", "type", "scale", "zero point"
FORMULA = "A quantized value q stands for (q - zero point) * scale."


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    role: str
    signature: str | None
    name: str | None
    """The signature's name for it, if there is a signature."""
    tensor: str | None
    type: str
    scale: float | None
    zero_point: int | None

    def row(self) -> tuple[str, ...]:
        name = f"{self.signature}/{self.name}" if self.signature else self.name or ""
        if self.scale is None:
            return self.role, name, self.type, "", ""
        return self.role, name, self.type, str(np.float32(self.scale)), str(self.zero_point)


def ports(model: Model) -> list[Port]:
    ways = [(each.key, each.inputs, each.outputs) for each in model.signatures]
    if all(each.graph is not model.main for each in model.signatures):
        main = model.main
        ways.insert(
            0, (None, [(v.name, v) for v in main.inputs], [(v.name, v) for v in main.outputs])
        )
    return [
        Port(role, key, name, value.name, value.dtype.name.lower(), scale, zero)
        for key, inputs, outputs in ways
        for role, named in (("input", inputs), ("output", outputs))
        for name, value in named
        for _, scale, zero in [quant_params(value) or (None, None, None)]
    ]

"""Compiles a model with Vela, which runs none. Only the child process imports this."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Any


def compile_for_npu(
    _: str, sources: list[Any], configuration: str, optimise: str, folder: Path
) -> Any:
    """The file that Vela makes of a model, its estimate of the NPU's cycles, and the SRAM."""
    from ethosu.vela.vela import main

    path, source = folder / "model.tflite", sources[0]  # Vela goes by the suffix.
    path.write_bytes(Path(source).read_bytes() if isinstance(source, str) else source)
    options = "--accelerator-config", configuration, "--optimise", optimise
    main([str(path), *options, "--output-dir", str(folder)])
    [summary] = folder.glob("model_summary_*.csv")
    [row] = csv.DictReader(summary.read_text().splitlines())
    cycles, sram = float(row["cycles_total"]), float(row["sram_memory_used"]) * 1024
    return (folder / "model_vela.tflite").read_bytes(), round(cycles), round(sram)

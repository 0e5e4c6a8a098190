"""The parent's end of the child process."""

from __future__ import annotations

import importlib.util
import itertools
import math
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

from circlepass import limits
from circlepass.errors import ModelError, OutputError, UsageError
from circlepass.formats import Packed, pack, unchanged_source
from circlepass.ir import Model
from circlepass.wording import without_repeats

RUNTIMES = ("litert", "tensorflow", "onert")
"""Both models run in one of these."""
DESTINATIONS = ("gpu", "gpu-float16", "micro")
"""The original may fail in these, so they run only the result, and LiteRT is their reference."""

WORKER = Path(__file__).with_name("worker.py")

Program: TypeAlias = str | Packed
"""A model's path, or its bytes."""


class RunFailure(Exception):
    """A model did not run. The message says why."""


class OutOfTime(RunFailure):
    pass


def reference_runtime(runtime: str | None) -> str:
    """Return the runtime in which both models run, when `runtime` is asked for."""
    if runtime is None or runtime in DESTINATIONS:
        return "litert"
    if runtime not in RUNTIMES:
        known = ", ".join((*RUNTIMES, *DESTINATIONS))
        raise UsageError(f"unknown runtime {runtime!r}: choose from {known}")
    if runtime != "litert" and importlib.util.find_spec(runtime) is None:
        raise UsageError(f"{runtime} is not installed: it comes with the extra [{runtime}]")
    return runtime


class Child:
    """A runtime's process. It starts on first use and after a crash, and ends with the `with`."""

    def __init__(self, runtime: str = "litert", settings: Mapping[str, str] | None = None) -> None:
        """`settings` are for its environment."""
        self.runtime, self._settings = runtime, dict(settings or {})
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = ExitStack()
        self._folder: Path | None = None
        self._numbers = itertools.count()
        self._packed: tuple[Model, Packed] | None = None
        self._held: Sequence[Program] = ()

    @property
    def kernels(self) -> tuple[str, ...]:
        """The kinds of kernels that its runtime has."""
        return (self.runtime,) if self.runtime in ("micro", "onert") else ("plain", "xnnpack")

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self._stop()

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, str(WORKER), str(limits.MAX_RUN_MEMORY), self.runtime],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ
                | self._settings
                | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        return self._process

    def remember(self, model: Model, packed: Packed) -> None:
        """Note that `model` is already packed, so that these very bytes run."""
        self._packed = model, packed

    def program(self, model: Model) -> Program:
        """`model` as the child takes it. It goes through the pipe, and so needs no disk space."""
        # Where it can be, the reference is the user's own file, which our writer never touched.
        source = unchanged_source(model)
        if source is not None and (existing := source.current_path()):
            return str(existing)
        if source is not None:
            packed = Packed([source.buffer], len(source.data))
        elif self._packed and self._packed[0].graphs is model.graphs:
            packed = self._packed[1]
        else:
            try:
                packed = pack(model)
            except ModelError as error:  # A Circle operator or type that has no TFLite form.
                raise RunFailure(str(error)) from None
        return self._file_of(packed, model.format) if self.runtime == "onert" else packed

    def _file_of(self, packed: Packed, format: str) -> str:
        """onert reads only files."""
        try:
            if self._folder is None:
                folder = tempfile.TemporaryDirectory(prefix="circlepass-")
                self._folder = Path(self._cleanup.enter_context(folder))
            path = self._folder / f"{next(self._numbers)}.{format}"
            with path.open("wb") as file:
                file.writelines(packed.chunks())
        except OSError as error:
            raise OutputError(
                f"cannot write a temporary file for onert: {error.strerror}"
            ) from None
        return str(path)

    def request(
        self,
        action: str,
        programs: Sequence[Program],
        extra_seconds: float = 0,
        /,
        **arguments: Any,
    ) -> Any:
        process, seconds = self.start(), math.ceil(limits.MAX_RUN_SECONDS + extra_seconds)
        assert process.stdin is not None and process.stdout is not None
        timer = threading.Timer(seconds, process.kill)
        timer.daemon = True
        timer.start()
        try:
            self._send(process.stdin, (action, seconds, arguments), programs)
            process.stdin.flush()
            error, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            timed_out = not timer.is_alive() or timer.finished.wait(0.05)
            status = self._stop()
            who = "Vela" if self.runtime == "vela" else "the interpreter"
            if timed_out:
                raise OutOfTime(f"{who} did not finish in {seconds} s") from None
            cause = f"signal {-status}" if status < 0 else f"status {status}"
            raise RunFailure(f"{who} aborted with {cause}") from None
        finally:
            timer.cancel()
        if error is not None:
            raise RunFailure(without_repeats(error))
        return result

    def _send(self, pipe: IO[bytes], request: object, programs: Sequence[Program]) -> None:
        """The child keeps the models of its last request, so they need not be sent again."""
        is_held = list(map(id, programs)) == list(map(id, self._held))
        sources = [each if isinstance(each, str) else each.size for each in programs]
        pickle.dump((request, None if is_held else sources), pipe, pickle.HIGHEST_PROTOCOL)
        for each in programs:
            if not is_held and not isinstance(each, str):
                pipe.writelines(each.chunks())
        self._held = programs

    def _stop(self) -> int:
        process, self._process, self._held = self._process, None, ()
        if process is None:
            return 0
        with suppress(OSError), process:
            process.kill()
        return process.wait()

"""The parent's end of the child process, and the model files that the two share."""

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
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from circlepass import limits
from circlepass.errors import ModelError, UsageError
from circlepass.formats import Packed, pack, unchanged_source
from circlepass.graph import Model

RUNTIMES = ("litert", "tensorflow", "onert")

WORKER = Path(__file__).with_name("worker.py")


class RunFailure(Exception):
    """A model did not run. The message says why."""


class OutOfTime(RunFailure):
    pass


def check_runtime(runtime: str) -> None:
    if runtime not in RUNTIMES:
        raise UsageError(f"unknown runtime {runtime!r}: choose from {', '.join(RUNTIMES)}")
    if runtime != "litert" and importlib.util.find_spec(runtime) is None:
        raise UsageError(f"{runtime} is not installed: it comes with the extra [{runtime}]")


class Child:
    """Starts on first use, and again after a crash. Leaving `with` ends it, and its files."""

    def __init__(self, runtime: str = "litert") -> None:
        self.runtime = runtime
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = ExitStack()
        self._folder: Path | None = None
        self._numbers = itertools.count()
        self._packed: tuple[Model, Packed] | None = None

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
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        return self._process

    def remember(self, model: Model, packed: Packed) -> None:
        """Where `model` runs as it is, these very bytes run."""
        self._packed = model, packed

    @contextmanager
    def file_of(self, model: Model) -> Iterator[str]:
        """The path of a file that holds `model`."""
        # Where it can be, the reference is the user's own file, which our writer never touched.
        source = unchanged_source(model)
        if source is not None and (existing := source.current_path()):
            yield str(existing)
            return
        try:
            if self._folder is None:
                folder = tempfile.TemporaryDirectory(prefix="circlepass-")
                self._folder = Path(self._cleanup.enter_context(folder))
            path = self._folder / f"{next(self._numbers)}.{model.format}"
            with path.open("wb") as file:
                file.writelines(self._pack(model).chunks() if source is None else [source.data])
        except ModelError as error:  # A Circle operator or type that has no TFLite form.
            raise RunFailure(str(error)) from None
        except OSError as error:
            raise RunFailure(f"no temporary file could be written: {error.strerror}") from None
        try:
            yield str(path)
        finally:
            with suppress(OSError):  # On Windows, while the child still maps it.
                path.unlink()

    def request(self, action: str, extra_seconds: float = 0, /, **arguments: Any) -> Any:
        process, seconds = self.start(), math.ceil(limits.MAX_RUN_SECONDS + extra_seconds)
        assert process.stdin is not None and process.stdout is not None
        timer = threading.Timer(seconds, process.kill)
        timer.daemon = True
        timer.start()
        try:
            pickle.dump((action, seconds, arguments), process.stdin)
            process.stdin.flush()
            error, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            timed_out = not timer.is_alive() or timer.finished.wait(0.05)
            status = self._stop()
            if timed_out:
                raise OutOfTime(f"the interpreter did not finish in {seconds} s") from None
            cause = f"signal {-status}" if status < 0 else f"status {status}"
            raise RunFailure(f"the interpreter aborted with {cause}") from None
        finally:
            timer.cancel()
        if error is not None:
            raise RunFailure(error)
        return result

    def _pack(self, model: Model) -> Packed:
        return self._packed[1] if self._packed and self._packed[0] is model else pack(model)

    def _stop(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        with suppress(OSError), process:
            process.kill()
        return process.wait()

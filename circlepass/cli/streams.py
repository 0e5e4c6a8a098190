"""Standard streams that may be closed or full, whoever writes to them: click, argparse or Rich."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import IO, Any

from circlepass.errors import OutputError

_READER_LEFT = 141
"""What a shell reports for SIGPIPE."""


class _Output:
    """Writes at once, so that a failure is told where it happens and not as Python exits."""

    def __init__(self, stream: IO[Any]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stream, name)
        return _Output(found) if name == "buffer" else found

    def write(self, data: Any) -> int:
        try:
            count = self._stream.write(data)
            self._stream.flush()
        except OSError as error:
            if not len(data):  # Click probes a stream so, and swallows any error.
                return 0
            with open(os.devnull, "wb") as sink:  # For what is still in the buffer.
                os.dup2(sink.fileno(), self._stream.fileno())
            if isinstance(error, BrokenPipeError) and isinstance(data, str):
                sys.exit(_READER_LEFT)  # As `head` does, on purpose.
            raise OutputError(f"cannot write to standard output: {error.strerror}") from None
        return count


@contextmanager
def guarded_streams() -> Iterator[None]:
    with ExitStack() as stack:

        def null(access: int) -> IO[str]:
            return stack.enter_context(open(os.open(os.devnull, access), "w"))

        # Python has None for a closed stream. Writing to a read-only one fails as it should.
        stack.enter_context(redirect_stdout(_Output(sys.stdout or null(os.O_RDONLY))))
        stack.enter_context(redirect_stderr(sys.stderr or null(os.O_WRONLY)))
        yield

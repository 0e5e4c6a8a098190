"""Fuzzes reading, rewriting and writing with atheris, from models that the tests generate.

python -m tools.fuzz_reader -max_total_time=1200
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["circlepass"]):
    import circlepass.api  # noqa: F401

from tests.support.fuzzing import exercise
from tests.support.samples import varied_models


def main():
    with tempfile.TemporaryDirectory() as corpus:
        for number, data in enumerate(varied_models()):
            Path(corpus, str(number)).write_bytes(data)
        flags = [sys.argv[0], corpus, "-timeout=20", "-rss_limit_mb=2048", *sys.argv[1:]]
        atheris.Setup(flags, lambda data: exercise(data, rewrite=sum(data) % 4 == 0))
        atheris.Fuzz()


if __name__ == "__main__":
    main()

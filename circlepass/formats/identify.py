"""Tells which dialect a file is in, or what else it is."""

from __future__ import annotations

import re

from circlepass.errors import ModelError
from circlepass.formats.dialects import DIALECTS, Dialect

_FOREIGN = {
    rb"version https://git-lfs": "a Git LFS pointer: fetch the model with `git lfs pull`",
    rb"\.{0,2}[./]*\.git/annex/|/annex/objects/": "a git-annex pointer: use `git annex get`",
    rb"\x1f\x8b\x08": "gzip-compressed: unpack it first",
    rb"\xfd7zXZ\0|BZh\d1AY|\x28\xb5\x2f\xfd": "compressed: unpack it first",
    rb"\0{0,16}PK[\x03\x05][\x04\x06]": (
        "a zip archive, such as a .task bundle or a Keras or PyTorch file: "
        "unzip it and give a .tflite from inside. Only run, inspect and verify take bundles"
    ),
    rb"LITERTLM": "a LiteRT-LM bundle, which only run, inspect and verify take",
    rb"\x89HDF": "an HDF5 file, such as a Keras model: convert it to .tflite first",
    rb"GGUF": "a GGUF model",
    rb"....\0\0\0\0\{\"": "a safetensors file",
    rb"\x08[\x02-\x0f][\x12\x1a\x22\x28\x32\x3a\x42]": "an ONNX model: convert it to .tflite first",
    rb"(?i)\s*<(!doctype|html)": "a web page: the download may have failed",
}


def identify(data: memoryview) -> Dialect | None:
    """The dialect that the identifier names. None if there is none, as in the oldest files."""
    head = bytes(data[:64])
    for dialect in DIALECTS.values():
        if head[4:8] == dialect.identifier:
            return dialect
    if not head:
        raise ModelError("the file is empty")
    for signature, description in _FOREIGN.items():
        if re.match(signature, head, re.DOTALL):
            raise ModelError(f"not a .tflite or .circle model: it is {description}")
    return None


def not_a_model() -> ModelError:
    return ModelError("not a .tflite or .circle model: it has neither identifier, TFL3 or CIR0")

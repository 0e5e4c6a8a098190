"""Scores a text with bundles in LiteRT-LM, and packs a model into one.

Run as a script, this file is the child process: the runtime aborts on some models.
"""

import json
import os
import subprocess
import sys
import tempfile

import pytest

LETTERS = "abcdefghijklmnop"
"""The vocabulary of `write_bundle`."""


def scores(paths, backend="cpu"):
    """For each bundle its score, or the runtime's error. Skips the test without the runtime."""
    pytest.importorskip("litert_lm")
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"XDG_RUNTIME_DIR": folder}
        if backend == "gpu":
            driver = os.environ.get("CIRCLEPASS_TEST_VULKAN16")
            environment["VK_ICD_FILENAMES"] = driver or pytest.skip("Lavapipe is not set up")
        # With -I, the import finds the package and not this file.
        command = [sys.executable, "-I", __file__, backend, *map(str, paths)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


def write_bundle(path, model):
    """With a tokenizer in which each of `LETTERS` is a token."""
    makers = pytest.importorskip("litert_lm_builder")
    vocabulary = {letter: number for number, letter in enumerate(LETTERS)}
    tokenizer = {"version": "1.0", "model": {"type": "BPE", "vocab": vocabulary, "merges": []}}
    parts = {
        "metadata.pbtext": b"stop_tokens { token_ids { ids: 15 } } max_num_tokens: 32",
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "model.tflite": model,
    }
    with tempfile.TemporaryDirectory() as folder, path.open("wb") as stream:
        names = [os.path.join(folder, name) for name in parts]
        for name, content in zip(names, parts.values(), strict=True):
            with open(name, "wb") as part:
                part.write(content)
        builder = makers.LitertLmFileBuilder()
        builder.add_llm_metadata(names[0])
        builder.add_hf_tokenizer(names[1])
        builder.add_tflite_model(names[2], makers.TfLiteModelType.PREFILL_DECODE)
        builder.build(stream)
    return path


def _score(path, backend):
    import litert_lm

    device = litert_lm.Backend.GPU() if backend == "gpu" else litert_lm.Backend.CPU(thread_count=1)
    try:
        with litert_lm.Engine(path, device, cache_dir=":nocache") as engine:
            session = engine.create_session(apply_prompt_template=False)
            session.run_prefill(["amanhidingfood"])
            return session.run_text_scoring(["behind"]).scores[0]
    except RuntimeError as error:
        return str(error)


if __name__ == "__main__":
    print(json.dumps([_score(path, sys.argv[1]) for path in sys.argv[2:]]))

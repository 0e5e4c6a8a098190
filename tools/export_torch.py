"""Export pretrained PyTorch models to .tflite with litert-torch, for the benchmarks.

Run it in an environment of its own:

    pip install litert-torch==0.10.0 transformers==5.27.1 matplotlib onnx

The files are named as torch_vit.tflite is. Beside each is an .npz with a tokenized text or a
photograph, which `circlepass run --inputs` takes. The weights come from Hugging Face.
"""

import argparse
from pathlib import Path

import litert_torch
import numpy as np
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image

SEQUENCE_LENGTH = 128
SENTENCE = "The optimized model has to give the same answer as the original, only sooner."
QUESTION = "What does an optimizer have to keep?"


def photograph(repository):
    processor = transformers.AutoImageProcessor.from_pretrained(repository)
    image = Image.open(get_sample_data("grace_hopper.jpg"))
    return processor(image, return_tensors="pt")


def tokens(*texts):
    def tokenize(repository):
        tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
        return tokenizer(
            *texts, padding="max_length", max_length=SEQUENCE_LENGTH, return_tensors="pt"
        )

    return tokenize


MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", tokens(SENTENCE)),
    "reranker": (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "AutoModelForSequenceClassification",
        tokens(QUESTION, SENTENCE),
    ),
    "distilbert_sst2": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        tokens(SENTENCE),
    ),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", photograph),
}


class FirstOutput(torch.nn.Module):
    """The logits of a model with a head, and the last hidden state of one without."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return dict([next(iter(self.model(**inputs).items()))])


class Positional(torch.nn.Module):
    """ONNX's tracer passes no keywords."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))


def export(name, path):
    repository, kind, prepare = MODELS[name]
    model = FirstOutput(getattr(transformers, kind).from_pretrained(repository)).eval()
    inputs = dict(prepare(repository))
    if path.suffix == ".onnx":
        traced = Positional(model, list(inputs)).eval()
        torch.onnx.export(traced, (*inputs.values(),), path, input_names=[*inputs], dynamo=False)
    else:
        litert_torch.convert(model, sample_kwargs=inputs).export(str(path))
    np.savez(path.with_suffix(".npz"), **{key: each.numpy() for key, each in inputs.items()})


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=MODELS, help="export this model alone")
    parser.add_argument("--onnx", action="store_true", help="write .onnx instead, for onnx2tf")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in [arguments.only] if arguments.only else MODELS:
        path = arguments.folder / f"torch_{name}.{'onnx' if arguments.onnx else 'tflite'}"
        export(name, path)
        print(path, flush=True)


if __name__ == "__main__":
    main()

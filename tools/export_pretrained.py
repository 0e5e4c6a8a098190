"""Export pretrained all-MiniLM-L6-v2 and distilgpt2 to .tflite, for benchmark_inference.py.

Run it once under each TensorFlow, in an environment of its own:

    pip install tensorflow-cpu==2.13.1 transformers==4.33.3
    pip install tensorflow==2.22.0 tf_keras==2.22.0 transformers==4.57.6

The files are named after the version, as in tf213_minilm.tflite. Beside each is an .npz with a
tokenized sentence, which `circlepass run --inputs` takes. The weights come from Hugging Face.
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import transformers
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from transformers.modeling_tf_pytorch_utils import load_pytorch_state_dict_in_tf2_model

SEQUENCE_LENGTH = 128
SENTENCE = "The optimized model has to give the same answer as the original, only sooner."
REPOSITORIES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
}


def erf_gelu(x):
    """As older releases of transformers spell it. The converter leaves this grouping to Flex."""
    return x * (0.5 * (1.0 + tf.math.erf(x / math.sqrt(2.0))))


def load_model(repository):
    """Without a task head. `from_pretrained` would need PyTorch to read these checkpoints."""
    config = transformers.AutoConfig.from_pretrained(repository, use_cache=False)
    model = transformers.TFAutoModel.from_config(config)
    checkpoint = load_file(hf_hub_download(repository, "model.safetensors"))
    model, report = load_pytorch_state_dict_in_tf2_model(
        model, checkpoint, tf_inputs=model.dummy_inputs, output_loading_info=True
    )
    if report["missing_keys"]:
        raise SystemExit(f"{repository} lacks weights: {report['missing_keys']}")
    if config.model_type == "bert":
        for layer in model.bert.encoder.layer:
            layer.intermediate.intermediate_act_fn = erf_gelu
    return model


def tokenize(repository):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer([SENTENCE], padding="max_length", max_length=SEQUENCE_LENGTH)
    return {name: np.array(rows, np.int32) for name, rows in batch.items()}


def convert(model, inputs):
    @tf.function(autograph=False)
    def serve(**tensors):
        return {"last_hidden_state": model(**tensors, training=False).last_hidden_state}

    specs = {name: tf.TensorSpec(array.shape, tf.int32, name) for name, array in inputs.items()}
    holder = tf.Module()
    holder.weights = list(model.variables)
    with tempfile.TemporaryDirectory() as saved_model:
        tf.saved_model.save(holder, saved_model, serve.get_concrete_function(**specs))
        converter = tf.lite.TFLiteConverter.from_saved_model(saved_model)
        converter.target_spec.supported_ops = [
            tf.lite.OpsSet.TFLITE_BUILTINS,
            tf.lite.OpsSet.SELECT_TF_OPS,
        ]
        return converter.convert()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=REPOSITORIES, help="export this model alone")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    major, minor = tf.__version__.split(".")[:2]
    for name in [arguments.only] if arguments.only else REPOSITORIES:
        path = arguments.folder / f"tf{major}{minor}_{name}.tflite"
        inputs = tokenize(REPOSITORIES[name])
        path.write_bytes(convert(load_model(REPOSITORIES[name]), inputs))
        np.savez(path.with_suffix(".npz"), **inputs)
        print(path, flush=True)


if __name__ == "__main__":
    main()

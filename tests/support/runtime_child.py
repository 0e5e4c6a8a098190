"""The other side of runtimes.py: `runtime_child.py RUNTIME FOLDER SECONDS`. Each job forks."""

import importlib
import math
import os
import pickle
import resource
import signal
import sys
from functools import partial
from pathlib import Path


def interpreted(module, xnnpack):
    """In LiteRT's interpreter, or in that of tflite-runtime, which has the same interface."""
    api = importlib.import_module(f"{module}.interpreter")
    kinds = api.OpResolverType
    kernels = kinds.AUTO if xnnpack else kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES

    def run(data, inputs, folder):
        interpreter = api.Interpreter(model_content=data, experimental_op_resolver_type=kernels)
        details = interpreter.get_input_details()
        for place, detail in enumerate(details):  # This runs in Python 3.9 too.
            interpreter.resize_tensor_input(detail["index"], inputs[place].shape)
        interpreter.allocate_tensors()
        for place, detail in enumerate(details):
            interpreter.set_tensor(detail["index"], inputs[place])
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]

    return run


def gpu(float32):
    """With the CPU for what the accelerator refuses, at the declared sizes."""
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator, Options

    def run(data, inputs, folder):
        os.environ["XDG_RUNTIME_DIR"] = str(folder)
        options = Options(HardwareAccelerator.GPU | HardwareAccelerator.CPU)
        options.gpu_options.enforce_f32 = float32
        model = CompiledModel.from_buffer(data, options=options)
        file = schema.Model.GetRootAs(data)
        graph, signatures = file.Subgraphs(0), range(file.SignatureDefsLength())
        number = next((n for n in signatures if file.SignatureDefs(n).SubgraphIndex() == 0), 0)
        signature = model.get_signature_by_index(number)
        # Buffers go in the signature's order, and the arrays in the graph's.
        sources, results = model.create_input_buffers(number), model.create_output_buffers(number)
        details = model.get_input_tensor_details(signature["key"])
        arrays = {graph.Inputs(place): array for place, array in enumerate(inputs)}
        for name, buffer in zip(signature["inputs"], sources, strict=True):
            buffer.write(arrays[details[name]["index"]])
        model.run_by_index(number, sources, results)
        details, arrays = model.get_output_tensor_details(signature["key"]), {}
        for name, buffer in zip(signature["outputs"], results, strict=True):
            index, shape, dtype = (details[name][key] for key in ("index", "shape", "dtype"))
            arrays[index] = buffer.read(math.prod(shape), dtype).reshape(shape)
        return [arrays[index] for index in graph.OutputsAsNumpy()]

    return run


def onert():
    from onert import infer

    def run(data, inputs, folder):
        path = folder / ("model.circle" if data[4:8] == b"CIR0" else "model.tflite")
        path.write_bytes(data)
        session = infer.session(str(path))
        return [each.copy() for each in session.infer(list(inputs))]

    return run


def micro():
    from tflite_micro.python.tflite_micro import runtime

    def run(data, inputs, folder):
        interpreter = runtime.Interpreter.from_bytes(data, arena_size=16 << 20)
        for position, array in enumerate(inputs):
            interpreter.set_input(array, position)
        interpreter.invoke()
        count = len(runtime.convert_bytearray_to_object(data).subgraphs[0].outputs)
        return [interpreter.get_output(position).copy() for position in range(count)]

    return run


def in_fork(run, data, inputs, folder, seconds):
    """The outputs, or None, and what the runtime printed."""
    log, answer = folder / "log", folder / "answer"
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            signal.alarm(seconds)
            descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(descriptor, 1)
            os.dup2(descriptor, 2)
            answer.write_bytes(pickle.dumps(run(data, inputs, folder)))
            status = 0
        except Exception as error:
            print(error, flush=True)
        finally:
            os._exit(status)
    outputs = pickle.loads(answer.read_bytes()) if os.waitpid(pid, 0)[1] == 0 else None
    return outputs, log.read_text(errors="replace").strip()


RUNNERS = {
    "litert": partial(interpreted, "ai_edge_litert", xnnpack=False),
    "2.14": partial(interpreted, "tflite_runtime", xnnpack=True),
    "2.14 plain": partial(interpreted, "tflite_runtime", xnnpack=False),
    "2.7": partial(interpreted, "tflite_runtime", xnnpack=True),
    "gpu": partial(gpu, float32=True),
    "gpu float16": partial(gpu, float32=False),
    "onert": onert,
    "micro": micro,
}


def main(name, folder, seconds):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    run = RUNNERS[name]()
    jobs = pickle.loads((folder / "jobs").read_bytes())
    results = [in_fork(run, *job, folder, seconds) for job in jobs]
    (folder / "results").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))

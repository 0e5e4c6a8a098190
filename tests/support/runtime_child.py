"""The other side of runtimes.py: `runtime_child.py RUNTIME FOLDER SECONDS`. Each job forks."""

import importlib.util
import math
import os
import pickle
import resource
import signal
import struct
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


def mediapipe(on_gpu, as_in_tasks=False):
    """In a MediaPipe graph, on OpenGL or with the plain kernels. It hands over all tensors as the
    bytes of float matrices."""
    os.environ["EGL_PLATFORM"] = "surfaceless"
    import numpy as np

    # The package's own module would import OpenCV, Matplotlib and JAX, which are not installed.
    package = importlib.util.find_spec("mediapipe")
    sys.modules["mediapipe"] = importlib.util.module_from_spec(package)
    from mediapipe.python import CalculatorGraph, packet_creator, packet_getter

    def run(data, inputs, folder):
        outputs = _count_outputs(data)
        (folder / "model.tflite").write_bytes(data)
        config = _mediapipe_graph(
            folder / "model.tflite", len(inputs), outputs, on_gpu, as_in_tasks
        )
        graph, found = CalculatorGraph(graph_config=config), {}
        for place in range(outputs):
            graph.observe_output_stream(f"y{place}", found.__setitem__)
        graph.start_run()
        for place, array in enumerate(inputs):
            raw = array.tobytes() + bytes(-array.nbytes % 4)
            matrix = packet_creator.create_matrix(np.frombuffer(raw, np.float32).reshape(-1, 1))
            graph.add_packet_to_input_stream(f"x{place}", matrix.at(0))
        try:
            graph.close()
        except RuntimeError as error:
            # MediaPipe gives no inputs to the operators that the delegate leaves to the CPU.
            if as_in_tasks or not on_gpu or "Calculator::Process()" not in str(error):
                raise
            return [np.zeros(0, np.float32)] * outputs
        floats = [packet_getter.get_float_list(found[f"y{n}"]) for n in range(outputs)]
        return [np.array(each, np.float32) for each in floats]

    return run


def _count_outputs(data):
    """Of the main graph. This Python has no bindings of the schema."""

    def follow(place):
        return place + struct.unpack_from("<I", data, place)[0]

    def third_field(table):
        fields = table - struct.unpack_from("<i", data, table)[0]
        return follow(table + struct.unpack_from("<H", data, fields + 8)[0])

    # A model's third field holds its subgraphs, and a subgraph's its outputs.
    main_graph = follow(third_field(follow(0)) + 4)
    return struct.unpack_from("<I", data, third_field(main_graph))[0]


def _mediapipe_graph(path, inputs, outputs, on_gpu, as_in_tasks):
    def node(name, sources, results, rest=""):
        streams = [f'input_stream: "{each}"' for each in sources]
        streams += [f'output_stream: "{each}"' for each in results]
        return f'node {{ calculator: "{name}Calculator" {" ".join(streams)} {rest} }}'

    def options(name, text):
        return f"options {{ [mediapipe.{name}CalculatorOptions.ext] {{ {text} }} }}"

    xs, ys = [f"x{n}" for n in range(inputs)], [f"y{n}" for n in range(outputs)]
    gpu = f"use_advanced_gpu_api: {str(as_in_tasks).lower()} allow_precision_loss: false"
    delegate = f"gpu {{ {gpu} }}" if on_gpu else "tflite {}"
    model = options("Inference", f'model_path: "{path}" delegate {{ {delegate} }}')
    model += ' input_side_packet: "OP_RESOLVER:kernels"'
    kernels = options("TfLiteCustomOpResolver", f"use_gpu: {str(on_gpu).lower()}")
    ranges = " ".join(f"ranges {{ begin: {n} end: {n + 1} }}" for n in range(outputs))
    parts = [
        *(f'input_stream: "{x}"' for x in xs),
        *(node("TensorConverter", [f"MATRIX:{x}"], [f"TENSORS:t{x}"]) for x in xs),
        node("ConcatenateTensorVector", [f"t{x}" for x in xs], ["xs"]),
        node(
            "TfLiteCustomOpResolver", [], [], f'output_side_packet: "OP_RESOLVER:kernels" {kernels}'
        ),
        node("Inference", ["TENSORS:xs"], ["TENSORS:ys"], model),
        node("SplitTensorVector", ["ys"], [f"t{y}" for y in ys], options("SplitVector", ranges)),
        *(node("TensorsToFloats", [f"TENSORS:t{y}"], [f"FLOATS:{y}"]) for y in ys),
    ]
    return "\n".join(parts)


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
    "android": partial(mediapipe, on_gpu=True),
    "android tasks": partial(mediapipe, on_gpu=True, as_in_tasks=True),
    "mediapipe": partial(mediapipe, on_gpu=False),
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

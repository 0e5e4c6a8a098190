"""The other side of runtimes.py: `runtime_child.py RUNTIME FOLDER`, with a fork for each job."""

import os
import pickle
import resource
import signal
import sys
from pathlib import Path


def litert():
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    def run(data, inputs, folder):
        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = Interpreter(model_content=data, experimental_op_resolver_type=plain)
        details = interpreter.get_input_details()
        for detail, array in zip(details, inputs, strict=True):
            interpreter.resize_tensor_input(detail["index"], array.shape)
        interpreter.allocate_tensors()
        for detail, array in zip(details, inputs, strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]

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


def in_fork(run, data, inputs, folder):
    """The outputs, or the runtime's last words."""
    log, answer = folder / "log", folder / "answer"
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            signal.alarm(60)
            descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(descriptor, 1)
            os.dup2(descriptor, 2)
            answer.write_bytes(pickle.dumps(run(data, inputs, folder)))
            status = 0
        except Exception as error:
            print(error, flush=True)
        finally:
            os._exit(status)
    if os.waitpid(pid, 0)[1] == 0:
        return pickle.loads(answer.read_bytes())
    return log.read_text(errors="replace").strip() or "it crashed"


def main(name, folder):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    run = {"litert": litert, "onert": onert, "micro": micro}[name]()
    jobs = pickle.loads((folder / "jobs").read_bytes())
    (folder / "results").write_bytes(pickle.dumps([in_fork(run, *job, folder) for job in jobs]))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

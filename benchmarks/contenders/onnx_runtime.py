"""ONNX Runtime's own LSTM and GRU nodes. ``threads=0`` lets the run-time take every core."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from . import streamed

GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2)}  # ours, in ONNX's order


def session(case, p, threads, inputs, outputs):
    """``inputs`` has the shapes of X and of any first states."""

    def reordered(w):
        parts = np.split(w.T, len(GATES[case.cell]))
        return np.concatenate([parts[i] for i in GATES[case.cell]])[None]

    bias = np.hstack([reordered(p["b"]), reordered(p.get("bh", 0 * p["b"]))])
    weights = {"W": reordered(p["wx"]), "R": reordered(p["wh"]), "B": bias}
    x, *states = inputs
    more = {"linear_before_reset": 1} if case.cell == "gru" else {}
    graph = helper.make_graph(
        [
            helper.make_node(
                case.cell.upper(), [x, *weights, "", *states], outputs, hidden_size=case.H, **more
            )
        ],
        case.cell,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs if name],
        [numpy_helper.from_array(w, name) for name, w in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def prediction(case, threads):
    _, p, (xs,) = case.problem()
    run = session(case, p, threads, {"X": xs.shape}, ["Y"]).run
    return lambda: run(None, {"X": xs}), lambda outputs: {"ys": outputs[0][:, 0]}


def stream(case, threads):
    _, p, (xs,) = case.problem()
    names, zeros = ["h", "c"] if case.cell == "lstm" else ["h"], np.zeros((1, case.B, case.H), np.float32)
    inputs, outputs = {"X": xs[:1].shape} | dict.fromkeys(names, zeros.shape), [f"new {x}" for x in names]
    run = session(case, p, threads, inputs, ["", *outputs]).run

    def step(state, x):
        state = run(outputs, dict(zip(names, state), X=x))
        return state, state[0]

    return streamed(step, [zeros] * len(names), xs[:, None])

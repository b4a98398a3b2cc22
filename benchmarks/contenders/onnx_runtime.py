"""ONNX Runtime's own LSTM node."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


def prediction(case, threads):
    """``threads=0`` lets the run-time take every core."""
    _, p, (xs,) = case.problem()

    def reordered(w):
        i, f, g, o = np.split(w.T, 4)
        return np.concatenate([i, o, f, g])[None]

    bias = reordered(p["b"])
    weights = {"W": reordered(p["wx"]), "R": reordered(p["wh"]), "B": np.hstack([bias, 0 * bias])}
    graph = helper.make_graph(
        [helper.make_node("LSTM", ["X", *weights], ["Y"], hidden_size=case.H)],
        "lstm",
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, xs.shape)],
        [helper.make_tensor_value_info("Y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(w, name) for name, w in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"X": xs}), lambda outputs: {"ys": outputs[0][:, 0]}

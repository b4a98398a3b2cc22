import numpy as np
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from loopgrad import pytree


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run(model, *inputs, runtime="onnxruntime"):
    """Feeds the leaves of ``inputs`` in order."""
    names = [value.name for value in model.graph.input]
    given = dict(zip(names, map(np.asarray, pytree.leaves(inputs)), strict=True))
    if runtime == "openvino":
        core = pytest.importorskip("openvino").Core()
        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        return core.compile_model(core.read_model(model.SerializeToString()), "CPU", options)(
            given
        ).to_tuple()
    with np.errstate(all="ignore"):
        return (ReferenceEvaluator if runtime == "reference" else session)(model).run(None, given)


def assert_matches(actual, expected, tolerance=1e-5, least=0):
    """Relative to each array's largest entry, or to ``least``."""
    for a, e in zip(pytree.leaves(actual), pytree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        size = np.max(np.abs(e), where=np.isfinite(e), initial=least)
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * size)


def operators(model):
    return [node.op_type for node in model.graph.node]

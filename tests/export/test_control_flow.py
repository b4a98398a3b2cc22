"""The exports refuse a loop that stops by name, and take a ``cond`` that is only a choice."""

import numpy as np
import pytest

import loopgrad as lg

INIT, XS = np.ones((2, 3), np.float32), np.linspace(-2, 2, 24, dtype=np.float32).reshape(4, 2, 3)


def halved(h):
    return lg.while_loop(lambda h: h.sum() > 1, lambda h: h / 2, h)


def looked_up(h):
    return lg.cond(h[0] > 0, lambda: h * lg.take(np.arange(3, dtype=np.float32), np.argmax(h)), lambda: h)


def step_of(f):
    def step(h, x):
        h = lg.vmap(f)(h + x)
        return h, h

    return step


@pytest.mark.parametrize("f", [halved, looked_up])
def test_they_are_refused_by_name(f, tmp_path):
    with pytest.raises(ValueError, match=r"cannot export to C.*lg\.while_loop.*lg\.cond"):
        lg.export.step_to_c(step_of(f), INIT, XS, tmp_path / "step.c")
    assert not list(tmp_path.iterdir())
    pytest.importorskip("onnx")
    with pytest.raises(ValueError, match=r"cannot export to ONNX.*lg\.while_loop.*lg\.cond"):
        lg.export.step_to_onnx(step_of(f), INIT, XS)


def test_small_branches_are_exported():
    pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    step = step_of(lambda h: lg.cond(h[0] > 0, np.tanh, np.cos, h))
    session = onnxruntime.InferenceSession(lg.export.step_to_onnx(step, INIT, XS).SerializeToString())
    feeds = {x.name: XS if len(x.shape) == 3 else INIT for x in session.get_inputs()}
    np.testing.assert_allclose(session.run(None, feeds)[0], lg.scan(step, INIT, XS)[1], atol=1e-5)

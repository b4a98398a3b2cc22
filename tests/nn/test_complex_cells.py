"""A cell with complex weights and a complex state, wherever a cell may go."""

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.tasks.model_file import load_model
from loopgrad.tasks.text import train_text


class Rotating(lg.nn.Cell):
    pole: np.ndarray
    read: np.ndarray

    def __init__(self, input_size, hidden_size, rng):
        self.pole = 0.8 * np.exp(1j * rng.normal(size=hidden_size))
        self.read = rng.normal(size=(input_size, 2 * hidden_size)).view(complex) / input_size

    def initial_state(self, batch_size):
        return np.zeros((batch_size, len(self.pole)), complex)

    def step(self, h, x):
        h = self.pole * h + x @ self.read
        return h, h.real


XS = np.random.default_rng(0).normal(size=(6, 2, 2)).astype(np.float32)


def test_a_layer_keeps_its_precision_and_its_inputs_imaginary_part():
    layer = lg.nn.Recurrent(Rotating, 2, 3)
    ys, h = layer(XS)
    assert (ys.dtype, h.dtype) == (np.float32, np.complex64)
    np.testing.assert_allclose(layer(1j * XS)[1], 1j * h, atol=1e-6)
    assert layer.astype(np.float64)(XS)[1].dtype == np.complex128


def test_in_pytorch():
    torch = pytest.importorskip("torch")
    from loopgrad.torch import Recurrent

    module = Recurrent(Rotating, 2, 3)
    assert module.pole_l0.imag.all()
    arrays = {name: x.numpy() for name, x in module.state_dict().items()}
    layer = lg.storage.fill(lg.nn.Recurrent(Rotating, 2, 3), arrays)
    module(torch.tensor(XS))[0].sum().backward()
    expected = lg.grad(lambda layer: layer(XS)[0].sum())(layer)
    np.testing.assert_allclose(module.pole_l0.grad, expected.cells[0].pole, rtol=1e-4)


def test_a_trained_model_opens_and_resumes(tmp_path):
    text, options = "to be or not " * 30, {"cell": Rotating, "out": tmp_path / "model"}
    run = train_text(text, hidden=3, layers=1, epochs=1, **options)
    opened = load_model(options["out"], Rotating)
    np.testing.assert_array_equal(opened.weights["rnn"].cells[0].pole, run.model.weights["rnn"].cells[0].pole)
    assert len(train_text(text, epochs=2, resume=True, **options).history) == 2

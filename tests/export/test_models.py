"""``loopgrad export`` on each kind of model."""

import dataclasses
import json

import numpy as np
import onnx
import pytest
import torch

from loopgrad import pytree
from loopgrad.export import plug_ins, to_c, to_guitarml, to_nam
from loopgrad.export.nam import reference_noise
from loopgrad.readers.arguments import in_the_command
from loopgrad.tasks.model_file import load_model
from tests.export.compilers import run_c
from tests.export.models import OWN_CELL
from tests.export.runtime import assert_matches, operators, run


def stirred(model, **settings):
    """The model with random weights, since training starts some at zero, where they would hide a fault."""
    model = dataclasses.replace(model, settings=dataclasses.replace(model.settings, **settings))
    if model.kind == "series" and "net_share" in model.meta:  # at 0, the net would be left out of the graph
        model = dataclasses.replace(model, meta=model.meta | {"net_share": 0.5})
    return dataclasses.replace(model, weights=model.fresh_weights(np.random.default_rng(1)))


def inputs_for(model, *lead):
    rng, example = np.random.default_rng(0), model.example_input()
    if example.dtype.kind == "i":
        return rng.integers(len(model.meta["vocabulary"]), size=lead)
    x = rng.normal(size=(*lead, example.shape[-1]))
    if model.kind == "series":
        grouped, measured = model.meta["group"] is not None, len(model.meta["center"][0])
        x[..., :measured] = model.meta["center"][0] + x[..., :measured] * model.meta["scale"][0]
        x[..., -1] = x[..., -1] > 0 if grouped else x[..., -1]
    else:
        x = model.meta["mean"] + x / model.meta["gain"]
    x[rng.random(x.shape) < (model.kind != "audio") * 0.1 * (np.arange(x.shape[-1]) == 0)] = np.nan
    return x.astype(np.float32)


@pytest.fixture
def exported(trained, command):
    def export(name, *options):
        cell = ["--cell", OWN_CELL] * (name == "own cell")
        model = stirred(load_model(trained(name), *cell[1:]))
        model.save("m")
        result = command("export m m.onnx", *cell, *options)
        assert result.status == 0, result.err
        return model, onnx.load("m.onnx")

    return export


@pytest.mark.slow
@pytest.mark.parametrize("name", ["text", "own cell", "series", "grouped series", "series by step", "audio"])
def test_models_that_stream(name, exported):
    model, file = exported(name)
    assert ("Scan" if name == "own cell" else model.settings.cell.upper()) in operators(file)
    xs = inputs_for(model, 40, 5)
    expected = model.forward(model.weights, xs)
    early, *state = run(file, xs[:1], pytree.map_leaves(np.zeros_like, expected[1]))
    late, *state = run(file, xs[1:], state)
    assert_matches((np.concatenate([early, late]), state), expected)


def test_quantiles_on_request(exported):
    model, file = exported("series", "--quantiles")
    xs = inputs_for(model, 8, 3)
    assert_matches(run(file, xs, model.initial_state(3)), model.with_quantiles().forward(model.weights, xs))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["text", "series"])
def test_lengths_on_request(name, exported):
    model, file = exported(name, "--lengths")
    xs, lengths = inputs_for(model, 8, 3), np.array([8, 0, 3])
    state = model.forward(model.weights, xs)[1]
    assert_matches(run(file, xs, state, lengths), model.forward(model.weights, xs, state, lengths))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["texts", "signals", "signals to numbers"])
def test_sequences(name, exported):
    model, file = exported(name)
    for lengths in ([1], [12, 1, 5, 7]):
        xs, lengths = inputs_for(model, lengths[0], len(lengths)), np.array(lengths)
        for runtime in ("onnxruntime", "reference"):
            expected = model.forward(model.weights, xs, None, lengths)[0]
            assert_matches(run(file, xs, lengths, runtime=runtime), expected)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 30])
def test_table(rows, exported):
    model, file = exported("table")
    x = inputs_for(model, rows)
    assert_matches(run(file, x), model.forward(model.weights, x)[0])
    metadata = {entry.key: entry.value for entry in file.metadata_props}
    assert sorted(json.loads(metadata["labels"])) == ["small", "큰"]
    assert len(json.loads(metadata["inputs"])) == x.shape[1]


def test_a_regression_on_a_table(exported, tmp_path):
    model, file = exported("table of numbers")
    x = inputs_for(model, 30)
    expected = model.forward(model.weights, x)[0]
    assert_matches(run(file, x), expected)
    to_c(model, tmp_path / "net.c")
    assert_matches(run_c(tmp_path / "net.c", x).reshape(expected.shape), expected)


@pytest.mark.parametrize("name", ["text", "texts"])
def test_vocabulary_lists_characters_by_id(name, exported):
    model, file = exported(name)
    vocabulary = json.loads(next(entry.value for entry in file.metadata_props if entry.key == "vocabulary"))
    ids = model.ids("나는 cat") if name == "text" else model.arrays(["나는 cat"])[0]
    assert "".join(vocabulary[i] for i in ids) == "나는 cat"


def with_dry_gain(model, gain):
    return dataclasses.replace(model, meta=model.meta | {"dry_gain": gain})


@pytest.mark.parametrize(("hidden", "dry_gain"), [(40, 1.0), (39, 0.02)])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_guitarml_rebuilt_in_pytorch(cell, hidden, dry_gain, trained, command, tmp_path):
    model = stirred(load_model(trained("audio")), cell=cell, hidden=hidden)
    with_dry_gain(model, dry_gain).save("m")
    assert ("Proteus takes" in command("export m m.json").err) == (cell == "lstm")
    file = json.loads((tmp_path / "m.json").read_text())
    sizes = file["model_data"]
    assert (sizes["model"], sizes["skip"], sizes["bias_fl"]) == ("SimpleRNN", 1, True)
    rec = getattr(torch.nn, sizes["unit_type"])(
        sizes["input_size"], sizes["hidden_size"], sizes["num_layers"]
    )
    net = torch.nn.ModuleDict(
        {"rec": rec, "lin": torch.nn.Linear(sizes["hidden_size"], sizes["output_size"])}
    )
    net.load_state_dict({name: torch.tensor(x) for name, x in file["state_dict"].items()}, strict=True)
    x = inputs_for(model, 300)
    with torch.no_grad():
        played = net.lin(net.rec(torch.tensor(x))[0]).numpy() + x[:, :1]
    assert_matches(played, with_dry_gain(model, 1.0).predict(x) + (dry_gain - 1) * x[:, :1])


def test_guitarml_refusals_and_advice(trained):
    model = load_model(trained("audio"))
    stereo = dataclasses.replace(model, meta=model.meta | {"outputs": 2})
    for unfit, cause in (
        (stirred(model, layers=2), "one recurrent layer"),
        (stirred(model, cell="rnn"), "cell is rnn"),
        (stirred(model, cell=OWN_CELL), "MinimalGatedUnit"),
        (stereo, "one output channel"),
        (load_model(trained("table")), "table model"),
    ):
        with pytest.raises(ValueError, match=cause):
            to_guitarml(unfit)
    model = with_dry_gain(model, 1.0)
    assert "NeuralPi takes" in plug_ins(stirred(model, hidden=20))
    assert "hidden=40" in plug_ins(model) and "hidden=39" in plug_ins(with_dry_gain(model, 0.02))
    with in_the_command():
        assert "Proteus needs --cell lstm with --hidden 40" in plug_ins(model)
    knobs = dataclasses.replace(stirred(model, hidden=40), meta=model.meta | {"mean": [0, 0, 0]})
    assert "Proteus does not take it" in plug_ins(knobs)
    faster = dataclasses.replace(stirred(model, hidden=40), meta=model.meta | {"rate": 48_000})
    assert "48,000 Hz" in plug_ins(faster)


def play_nam(file, sound):
    """A player that knows only the format's rules, in float32."""
    assert (file["version"].split(".")[:2], file["architecture"]) == (["0", "5"], "LSTM")
    numbers, config, layers = iter(file["weights"]), file["config"], []
    H = config["hidden_size"]

    def take(*shape):
        return np.fromiter(numbers, np.float32, np.prod(shape)).reshape(shape)

    for inputs in [config["input_size"]] + [H] * (config["num_layers"] - 1):
        layers.append([take(4 * H, inputs + H), take(4 * H), take(H), take(H)])
    head, offset = take(H), take(1)
    assert next(numbers, None) is None
    for x in sound:
        for layer in layers:
            w, b, h, c = layer
            a = (w @ np.concatenate([x, h]) + b).reshape(4, H)
            i, f, _, o = 1 / (1 + np.exp(-a))
            c = f * c + i * np.tanh(a[2])
            layer[2:] = (x := o * np.tanh(c)), c
        yield head @ x + offset


@pytest.mark.parametrize(("layers", "dry_gain"), [(1, 1.0), (3, 0.02)])
def test_nam_in_a_player_of_its_own(layers, dry_gain, trained, command, tmp_path):
    model = load_model(trained("audio"))
    model = stirred(
        dataclasses.replace(model, meta=model.meta | {"mean": [0.02], "gain": [9]}), layers=layers
    )
    with_dry_gain(model, dry_gain).save("m")
    assert command("export m m.nam").status == 0
    file = json.loads((tmp_path / "m.nam").read_text())
    assert file["sample_rate"] == 44_100
    for level in (0.001, 2):
        sound = level * np.random.default_rng(0).uniform(-1, 1, (200, 1)).astype(np.float32)
        expected = with_dry_gain(model, 1.0).predict(sound) + (dry_gain - 1) * sound
        assert_matches(np.array(list(play_nam(file, sound))), expected)


def decibels(sound):
    return 10 * np.log10(np.mean(np.square(sound)))


def test_a_nam_file_states_how_loud_it_plays_pink_noise(trained):
    model = load_model(trained("audio"))
    model = stirred(dataclasses.replace(model, meta=model.meta | {"mean": [0.02], "gain": [9], "rate": 4096}))
    noise, file = reference_noise(4096), to_nam(model)
    octaves = [np.sum(abs(np.fft.rfft(noise)[2**i : 2 ** (i + 1)]) ** 2) for i in range(4, 11)]
    np.testing.assert_allclose(octaves, octaves[-1], rtol=0.03)
    assert decibels(noise) == pytest.approx(-15, abs=1e-3)
    played = list(play_nam(file, noise[:, None]))
    assert file["metadata"]["loudness"] == pytest.approx(decibels(played), abs=1e-3)


def test_nam_refusals(trained):
    model = load_model(trained("audio"))
    for unfit, cause in (
        (model, "reads 2 channels"),
        (stirred(model, cell="gru"), "cell is gru"),
        (dataclasses.replace(model, meta=model.meta | {"mean": [0], "outputs": 2}), "one output channel"),
        (load_model(trained("table")), "table model"),
    ):
        with pytest.raises(ValueError, match=cause):
            to_nam(unfit)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["text", "own cell", "series", "grouped series", "series by step", "audio", "table"]
)
def test_c_of_models_that_stream(name, trained, command, tmp_path):
    cell = ["--cell", OWN_CELL] * (name == "own cell")
    model = stirred(load_model(trained(name), *cell[1:]))
    model.save("m")
    assert command("export m net.c", *cell).status == 0
    xs = inputs_for(model, 40) if name == "table" else inputs_for(model, 40, 1)
    expected = model.forward(model.weights, xs)[0]
    found = run_c(tmp_path / "net.c", xs, "if (state.error) return 1;")  # a missing value is no error
    assert_matches(found.reshape(expected.shape), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "bad"), [("audio", np.nan), ("series", np.inf)])
def test_c_of_a_model_skips_a_bad_sample(name, bad, trained, tmp_path):
    model = stirred(load_model(trained(name)))
    to_c(model, tmp_path / "net.c")
    xs = inputs_for(model, 20, 1)
    xs[:3, 0, 0] = np.nan if name == "series" else 0  # a series may start with missing values
    xs[7, 0, 0] = bad
    found = run_c(tmp_path / "net.c", xs, "if (state.error != net_NOT_FINITE) return 1;")
    assert np.isnan(found[7]).all()
    assert_matches(np.delete(found, 7, 0), model.forward(model.weights, np.delete(xs, 7, 0))[0][:, 0])


def test_the_command_says_how_much_memory_the_c_needs(trained, command, tmp_path):
    footprint = to_c(load_model(trained("audio")), tmp_path / "other.c")
    said = command("export", trained("audio"), "net.c").err
    assert f"weights take {footprint.weight_bytes:,} bytes" in said
    assert f"state {footprint.state_bytes:,} bytes" in said


@pytest.mark.slow
@pytest.mark.parametrize("name", ["texts", "signals"])
def test_c_of_sequences(name, trained, tmp_path):
    model = stirred(load_model(trained(name)), layers=2)
    to_c(model, tmp_path / "net.c", max_steps=100)
    xs, lengths = inputs_for(model, 12, 1), np.arange(1, 13)
    expected = model.forward(model.weights, np.repeat(xs, 12, axis=1), None, lengths)[0]
    main = """
    net_classify(&state, xs, ys, net_MAX_STEPS + 1);
    if (state.error != net_CHECK_FAILED) return 1;
    net_classify(&state, xs, ys, steps);
    if (state.error) return 1;
    if (!net_labels[1][0]) return 1;"""
    if name == "signals":
        main += """
        float y[net_OUTPUTS];
        xs[1] = 3e38f * 9;
        net_classify(&state, xs, y, steps);
        if (state.error != net_NOT_FINITE || y[0] == y[0]) return 1;"""
    assert_matches(run_c(tmp_path / "net.c", xs, then=main), np.concatenate([expected[-1:], expected[1:]]))


def test_nothing_is_written_over(trained, command, tmp_path):
    load_model(trained("table")).save("m.onnx")
    (tmp_path / "old.onnx").write_text("mine")
    assert "is an input" in command("export m.onnx m.onnx --force").err
    assert "--force" in command("export m.onnx old.onnx").err
    assert (tmp_path / "old.onnx").read_text() == "mine"
    assert command("export m.onnx old.onnx --force").status == 0
    assert ".onnx, .c, .nam or .json" in command("export m.onnx out.pt").err
    (tmp_path / "old.h").write_text("mine")
    assert "--force" in command("export m.onnx old.c").err
    assert (tmp_path / "old.h").read_text() == "mine"
    assert "--cell" in command("export", trained("own cell"), "own.onnx").err

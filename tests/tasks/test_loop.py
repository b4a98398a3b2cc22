import dataclasses
import errno
import os
import types
from pathlib import Path

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import pytree, storage
from loopgrad.parallel import World
from loopgrad.tasks.learner import Learner
from loopgrad.tasks.loop import train
from loopgrad.tasks.model_file import load_model
from loopgrad.tasks.run import Watcher
from loopgrad.tasks.settings import Settings
from loopgrad.tasks.task import Batch, Task
from loopgrad.tasks.text import MODELS, TextTask, train_text

SMALL = {"cell": "gru", "hidden": 16, "layers": 1, "batch": 32, "window": 16}


def assert_same(a, b):
    np.testing.assert_equal(pytree.leaves(a.weights), pytree.leaves(b.weights))


class After(Watcher):
    """Does something after each epoch has been written."""

    def __init__(self, action):
        self.action = action

    def epoch(self, epoch, is_best, path):
        self.action(epoch.number)


def interrupt(_):
    raise KeyboardInterrupt


def scripted(text, values, **attributes):
    """A task whose validation scores are given, and the list of the weights that it was asked to score."""
    seen = []

    def validate(self, weights, world):
        seen.append(weights)
        return dataclasses.replace(TextTask.validate(self, weights, world), value=values[len(seen) - 1])

    task = type("Scripted", (TextTask,), {"validate": validate, **attributes})
    return lambda choices, earlier: task(text, choices, earlier), seen


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("average", [0.0, 0.9])
def test_resuming_gives_the_uninterrupted_run_to_the_bit(text, tmp_path, average):
    options = SMALL | {"epochs": 3, "dropout": 0.1, "average": average}
    whole = train_text(text, **options)
    with pytest.raises(KeyboardInterrupt):
        train_text(text, out=tmp_path / "m", watcher=After(interrupt), **options)
    resumed = train_text(text, out=tmp_path / "m", resume=True)
    assert [epoch.train_loss for epoch in resumed.history] == [epoch.train_loss for epoch in whole.history]
    assert_same(resumed.model, whole.model)
    assert_same(load_model(tmp_path / "m"), whole.model)


def test_it_stops_early_and_keeps_the_best(text, tmp_path):
    build, seen = scripted(text, [3, 1, 2, 1.5, 0])
    run = train(build, MODELS, out=tmp_path / "m", epochs=9, patience=2, **SMALL)
    assert (len(run.history), run.best_epoch, run.score.value) == (4, 2, 1)
    assert run.model.weights is seen[1]
    assert_same(load_model(tmp_path / "m"), run.model)
    assert len(train(build, MODELS, out=tmp_path / "m", resume=True).history) == 4
    assert train(build, MODELS, out=tmp_path / "m", resume=True, epochs=10, patience=0).best_epoch == 5


def test_fitted_first_weights_can_stay_the_best(text):
    build, seen = scripted(text, [1, 2], starts_fitted=True)
    run = train(build, MODELS, epochs=1, **SMALL)
    assert run.best_epoch == 0 and run.model.weights is seen[0]


def test_the_state_is_carried_and_a_batch_without_items_only_moves_it(text):
    class Warmed(TextTask):
        def batches(self, rng):
            first, second, third, *_ = super().batches(rng)
            yield from [
                dataclasses.replace(first, counts=0 * first.counts),
                second,
                dataclasses.replace(third, fresh=True),
            ]

    task = Warmed(text, SMALL)
    weights = task.first_weights(np.random.default_rng(0))
    learner, state = Learner(task, weights, World()), None
    for batch in task.batches(np.random.default_rng(0)):
        summed, state = task.loss(
            learner.weights, batch.part(slice(None), [0]), None if batch.fresh else state
        )
        loss = learner.step(batch, 0.01, [0])
        assert loss == (pytest.approx(summed / batch.counts.sum()) if batch.counts.any() else None)
        np.testing.assert_allclose(learner.state, state, atol=1e-6)
        assert (learner.weights is weights) == (loss is None)


def test_lengths_make_few_programs_and_each_step_drops_out_other_units():
    class Dropping(Task):
        model = types.SimpleNamespace(settings=Settings())
        batches = validate = None

        def loss(self, weights, batch, state):
            return np.sum(lg.nn.dropout(batch["x"] * weights, 0.5, batch.rng)), None

    learner = Learner(Dropping(), np.ones(50, np.float32), World())
    for T in range(17, 33):
        batch = Batch({"x": np.ones((T, 2, 1), np.float32)}, {"lengths": np.full(2, T)}, np.ones(2))
        kept = np.random.default_rng([T]).random((T, 2, 50), np.float32) >= 0.5
        assert learner.step(batch, 0.0, [T]) == kept.sum()
    assert sum(f.traces for f in learner._compiled.values()) == 2


def test_a_loss_that_needs_values_trains_without_jit():
    class Masking(Task):
        model = types.SimpleNamespace(settings=Settings())
        batches = validate = None

        def loss(self, weights, batch, state):
            return np.sum(weights[batch["x"] > 0]), None

    learner = Learner(Masking(), np.ones(3, np.float32), World())
    for _ in range(2):
        learner.step(Batch({}, {"x": np.array([1, 0, 1])}, np.ones(3)), 0.25, [0])
    np.testing.assert_allclose(learner.weights, [0.5, 1, 0.5], atol=0.01)


def test_a_full_disk_leaves_the_last_good_file(text, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    watcher = After(lambda _: monkeypatch.setattr(os, "fsync", full))
    with pytest.raises(OSError, match="No space"):
        train_text(text, out=tmp_path / "m", epochs=2, watcher=watcher, **SMALL)
    monkeypatch.undo()
    assert os.listdir(tmp_path) == ["m"]
    assert len(train_text(text, out=tmp_path / "m", resume=True).history) == 2


def test_a_file_that_appears_during_the_first_epoch_is_kept(text, tmp_path):
    class Rival(Watcher):
        def step(self, loss, count):
            (tmp_path / "m.safetensors").write_text("theirs")

    run = train_text(text, out=tmp_path / "m.safetensors", epochs=2, watcher=Rival(), **SMALL)
    assert run.path == tmp_path / "m-2.safetensors" and len(os.listdir(tmp_path)) == 2
    assert (tmp_path / "m.safetensors").read_text() == "theirs"


def test_a_model_saved_alone_opens_but_does_not_resume(text, tmp_path):
    run = train_text(text, epochs=1, **SMALL)
    run.model.save(tmp_path / "m")
    assert_same(load_model(tmp_path / "m"), run.model)
    with pytest.raises(ValueError, match="optimizer's state"):
        train_text(text, out=tmp_path / "m", resume=True)


def test_a_later_format_is_refused_by_its_number(text, tmp_path):
    train_text(text, out=tmp_path / "m", epochs=1, **SMALL)
    arrays, metadata = storage.read_arrays(tmp_path / "m")
    storage.write_arrays(tmp_path / "m", arrays, metadata | {"format_version": "99"})
    with pytest.raises(ValueError, match="format version 99"):
        load_model(tmp_path / "m")


def test_a_file_of_format_1_opens_and_resumes(tmp_path):
    """The file is never to be written again: it stands for the models that users keep."""
    kept = Path(__file__).parent / "format-1" / "text.safetensors"
    assert load_model(kept).sample("ab", 7, temperature=0) == "cabcabc"
    (tmp_path / "m").write_bytes(kept.read_bytes())
    assert train_text("abc" * 100, out=tmp_path / "m", resume=True, epochs=4).history[-1].number == 4


def test_a_run_prints_as_one_line(text):
    run = train_text(text, epochs=1, **SMALL)
    assert (
        repr(run).startswith(f"Run(text model, nats_per_char={run.score.value:.4g}") and len(repr(run)) < 110
    )

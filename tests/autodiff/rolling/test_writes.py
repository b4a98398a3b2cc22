"""Loops that write into arrays: where their data say, and into plain arrays, which cannot take them."""

import numpy as np
import pytest

import loopgrad as lg
from tests.support import random_loops
from tests.support.python_loops import B, H, arguments, cell, ids


def values_by_choice(p, x):
    values, loss = np.zeros_like(p["b"]), 0.0
    for t, choice in enumerate(ids(len(x))):
        loss -= np.log(lg.softmax(values)[choice])
        values[choice] += p["a"] * (x[t, 0, 0] - values[choice])
    return loss


def table_of_values(p, x):
    table = np.zeros_like(p["W"], shape=(H, B, H))
    for t, (state, action) in enumerate(zip(ids(len(x)), ids(len(x) + 7)[7:])):
        table[state, :, action] = np.tanh(p["a"] * table[action].sum(axis=1) + x[t, :, 0])
    return table


def large_memory(p, x):
    memory = np.zeros_like(p["W"], shape=(50, B, H))
    for t, slot in enumerate(np.random.default_rng(0).integers(0, 50, len(x))):
        memory[slot] = cell(p, memory[slot] + memory[slot - 1], x[t])
    return memory


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("f", [values_by_choice, table_of_values, large_memory])
def test_writes_at_plain_indices_in_no_order_are_rolled(f):
    for graph in random_loops.check(f, 30, 50):
        assert "scan" in [node.op.name for node in graph.nodes]


def plain_rows(p, x):
    hs = np.zeros(x.shape)
    hs[0] = x[0] @ p["W"]


def plain_numbers(p, x):
    losses = np.zeros(len(x))
    losses[0] = p["a"]


@pytest.mark.parametrize("transform", [lg.grad, lg.jit])
@pytest.mark.parametrize(
    "f, fix",
    [
        (plain_rows, r"^buffer\[i\] = x.*np\.zeros_like"),
        (plain_numbers, r"^buffer\[i\] = x.*np\.zeros_like"),
        (lambda p, x: np.array([p["b"], p["b"]]), r"write np\.stack\(values\)"),
        (lambda p, x: np.mean([p["a"], p["a"]]), r"write np\.mean\(np\.stack\(values\)\)"),
    ],
)
def test_the_error_for_a_plain_array_names_its_own_fix(transform, f, fix):
    with pytest.raises(TypeError, match=fix) as error:
        transform(f)(*arguments(2))
    assert "static_argnums" not in str(error.value)

"""The compiler's strided views agree with NumPy's."""

import math

import numpy as np

from loopgrad.compiler.lowering.instructions import Value, View


def entries(view):
    """The offset of each entry."""
    return view.offset + np.tensordot(view.strides, np.indices(view.shape), 1)


def test_a_view_reshapes_without_a_copy_exactly_when_numpy_does():
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(1000):
        shape = tuple(rng.choice([1, 2, 3, 4, 6], rng.integers(1, 5)).tolist())
        memory = np.arange(math.prod(shape))
        index = tuple(slice(None, None, rng.choice([1, 1, 1, 2, -1])) for _ in shape)
        axes = rng.permutation(len(shape)).tolist() if rng.random() < 0.4 else range(len(shape))
        array = memory.reshape(shape)[index].transpose(axes)
        array = np.broadcast_to(array, (rng.choice([1, 1, 2]), *array.shape))
        view = View.of(Value(memory.size, memory.dtype), shape)
        view = view.sliced(tuple(range(n)[part] for n, part in zip(shape, index)))
        view = view.transposed(axes).broadcast(array.shape)

        new, left = [], array.size
        for _ in range(rng.integers(4)):
            new.append(int(rng.choice([n for n in range(1, left + 1) if left % n == 0])))
            left //= new[-1]
        expected, found = array.reshape(*new, left), view.reshaped((*new, left))
        assert (found is not None) == np.shares_memory(expected, memory)
        if found is not None:
            np.testing.assert_array_equal(entries(found), expected)
        outcomes.add((found is None, view.is_contiguous))
    assert outcomes == {(True, False), (False, False), (False, True)}

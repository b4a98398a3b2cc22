"""``check_grad``: comparing a gradient with central differences, ``(f(x + h) - f(x - h)) / 2h``."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.transforms import Argnums, checked_positions, flatten_weights, grad
from loopgrad.pytree import PyTree

STEPS = (1e-5, 1e-7, 1e-3, 1e-9)  # times an entry's size; a kink or a steep place nearby spoils only some
MOST_ENTRIES = 2000  # of each leaf
ROUNDING = 1e-10  # the error of a difference that rounding in f explains, as a share of f's value
ATOL = 1e-12


class _Direction(NamedTuple):
    """One direction in which a leaf is moved.

    Attributes:
        description: Its name in a message, such as "w at index [0, 1]".
        vector: The direction, shaped like the leaf.
        slope: The derivative along it, according to the gradient that is being checked.
        scale: The size of the entry that moves, or 1 if that is larger. The steps are multiples of it.
    """

    description: str
    vector: np.ndarray
    slope: float
    scale: float


def check_grad(
    f: Callable[..., PyTree],
    *args: PyTree,
    claimed: Callable[..., PyTree] | None = None,
    rtol: float = 1e-4,
    argnums: Argnums = 0,
) -> None:
    """Check a gradient against central differences in float64: loopgrad's own, or one derived by hand.

    Each entry of a checked argument is moved in turn, so ``f`` is called twice or more for each. Of a leaf
    with more than 2,000 entries, a fixed sample of that many is checked, and the whole leaf along one random
    direction. The two parts of a complex weight are checked as two weights.

    Args:
        f: A function that returns one real number.
        *args: Its arguments, whose floats are widened to float64.
        claimed: Your own gradient, as a function of the same arguments. By default,
            ``lg.grad(f, argnums)``.
        rtol: By what share the gradient and the difference may disagree.
        argnums: The position of the argument to check, which may be any pytree. With a tuple of positions,
            ``claimed`` returns a tuple with a gradient for each.

    Raises:
        AssertionError: At the first entry that differs. It names the leaf, the index and both values.
        TypeError: If there is no such argument, or ``claimed`` does not return a gradient for each.

    Examples:
        >>> def f(w):
        ...     return np.sum(w**3)
        >>> lg.check_grad(f, np.array([1.0, 2.0]), claimed=lambda w: 3 * w**2)
        >>> lg.check_grad(f, np.array([1.0, 2.0]), claimed=lambda w: 3 * w)
        Traceback (most recent call last):
        AssertionError: wrong gradient for w at index [1]: claimed 6, but differences give 12
    """
    positions = checked_positions(argnums, len(args))
    leaves, structure = flatten_weights(tuple(args[i] for i in positions))
    point: list[np.ndarray] = [np.array(leaf, _wide_dtype(leaf)) for leaf in leaves]
    is_checked = {i % len(args) for i in positions}
    wide_args = [None if i in is_checked else pytree.map_leaves(_widened, x) for i, x in enumerate(args)]
    names = []
    for i, own_structure in zip(positions, structure.children()):
        names += pytree.leaf_names(own_structure, _parameter_name(f, i % len(args)))

    def call(
        function: Callable[..., PyTree], moved: int | None = None, shift: np.ndarray | float = 0.0
    ) -> PyTree:
        """Call ``function`` on copies of the leaves, with ``shift`` added to number ``moved``."""
        shifted = [x + (shift if i == moved else 0.0) for i, x in enumerate(point)]
        given = list(wide_args)
        for i, tree in zip(positions, structure.unflatten(shifted)):
            given[i] = tree
        return function(*given)

    def compare(leaf: int, direction: _Direction) -> None:
        """Raise unless the difference along ``direction`` agrees with the gradient at one of the steps."""
        differences = []
        for h in np.multiply(STEPS, direction.scale):
            with np.errstate(all="ignore"):
                up, down = (float(call(f, leaf, sign * h * direction.vector)) for sign in (1, -1))
            difference = (up - down) / (2 * h)
            # Rounding in f limits what a difference can show, but is no excuse at the smaller steps.
            noise = ROUNDING * max(abs(up), abs(down)) / direction.scale
            if (
                np.isfinite(difference)
                and abs(direction.slope - difference) <= rtol * abs(difference) + noise + ATOL
            ):
                return
            differences.append(difference)
        raise AssertionError(
            f"wrong gradient for {direction.description}: {'claimed' if claimed else 'computed'} "
            f"{direction.slope:.9g}, but differences give {differences[0]:.9g}"
        )

    found = call(claimed or grad(f, argnums))
    if not isinstance(argnums, Sequence):
        if _is_one_for_each(found, args, argnums):
            name = _parameter_name(f, argnums % len(args))
            raise TypeError(
                f"claimed returned {len(found)} gradients, but only {name} is checked; "
                f"to check one for each argument, pass argnums={tuple(range(len(found)))}"
            )
        found = (found,)
    elif not isinstance(found, tuple | list) or len(found) != len(positions):
        raise TypeError(f"with argnums={argnums}, claimed must return a tuple of {len(positions)} gradients")
    by_argument: PyTree = tuple(found)
    gradients = structure.flatten_up_to(by_argument)
    rng = np.random.default_rng(0)
    for leaf, (name, x) in enumerate(zip(names, point)):
        gradient = np.asarray(gradients[leaf], x.dtype)
        if gradient.shape != x.shape:
            raise AssertionError(f"the gradient for {name} has the shape {gradient.shape}, not {x.shape}")
        for direction in _directions(name, x, gradient, rng):
            compare(leaf, direction)


def _is_one_for_each(found: PyTree, args: Sequence[PyTree], position: int) -> bool:
    """Whether ``found`` does not fit the argument that is checked, but fits the first few arguments."""
    if not isinstance(found, tuple | list) or not 1 < len(found) <= len(args):
        return False

    def size(tree: PyTree) -> int:
        return sum(map(np.size, pytree.leaves(tree)))

    return size(found) != size(args[position]) and all(size(g) == size(x) for g, x in zip(found, args))


def _directions(
    name: str, x: np.ndarray, gradient: np.ndarray, rng: np.random.Generator
) -> Iterator[_Direction]:
    """The directions in which to check one leaf: its entries, or a sample of them and a random direction."""
    is_sampled = x.size > MOST_ENTRIES
    entries = np.sort(rng.choice(x.size, MOST_ENTRIES, replace=False)) if is_sampled else np.arange(x.size)
    parts: dict[str, complex] = {name: 1}
    if x.dtype.kind == "c":
        parts = {f"the real part of {name}": 1, f"the imaginary part of {name}": 1j}
    for part, unit in parts.items():
        slopes = (gradient / unit).real
        for entry in entries:
            vector = np.zeros(x.shape, x.dtype)
            vector.flat[entry] = unit
            description = part
            if x.ndim:
                description += f" at index [{', '.join(map(str, np.unravel_index(entry, x.shape)))}]"
            yield _Direction(description, vector, slopes.flat[entry], max(abs(x.flat[entry]), 1.0))
        if is_sampled:
            vector = rng.standard_normal(x.shape) / np.sqrt(x.size)
            yield _Direction(f"{part} along a random direction", unit * vector, np.sum(slopes * vector), 1.0)


def _wide_dtype(x: np.ndarray | np.generic | complex) -> type:
    return np.complex128 if np.iscomplexobj(x) else np.float64


def _widened(leaf: object) -> object:
    """An array of floats in float64 or complex128. Anything else stays as it is."""
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "fc":
        return leaf.astype(_wide_dtype(leaf))
    return leaf


def _parameter_name(f: Callable[..., PyTree], position: int) -> str:
    """The name of a parameter of ``f``, for messages."""
    code = getattr(f, "__code__", None)
    if code and position < code.co_argcount:
        return code.co_varnames[position]
    return f"argument {position}" if position else "argument"

"""Checking a gradient against central differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.transforms import grad, weights

STEPS = (1e-5, 1e-7, 1e-3, 1e-9)  # times an entry's size; a kink or a steep place nearby spoils only some
MOST_ENTRIES = 2000  # of each leaf


def _widened(x: Any) -> Any:
    inexact = isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fc"
    return x.astype(_wide(x)) if inexact else x


def _wide(x: Any) -> type:
    return np.complex128 if np.iscomplexobj(x) else np.float64


def check_grad(
    f: Callable[..., Any], *args: Any, claimed: Callable[..., Any] | None = None, rtol: float = 1e-4
) -> None:
    """Compare the gradient for the first argument, or ``claimed(*args)``, with float64 central differences.

    Raises AssertionError at the first entry that differs. Of a leaf with more than 2,000 entries, a fixed
    sample of that many is checked, and the whole leaf along one random direction.
    """
    leaves, structure = weights(args[0])
    point: list[np.ndarray] = [np.array(leaf, _wide(leaf)) for leaf in leaves]
    rest = pytree.map_leaves(_widened, args[1:])

    def at(function: Callable[..., Any], k: int = -1, shift: Any = 0.0) -> Any:
        return function(
            structure.unflatten([x + (shift if i == k else 0.0) for i, x in enumerate(point)]), *rest
        )

    found = structure.flatten_up_to(at(claimed or grad(f)))
    rng = np.random.default_rng(0)
    for k, (name, x) in enumerate(zip(pytree.leaf_names(structure, _first_parameter(f)), point)):
        slopes = np.asarray(found[k], x.dtype)
        if slopes.shape != x.shape:
            raise AssertionError(f"the gradient for {name} has the shape {slopes.shape}, not {x.shape}")

        def compare(where: str, direction: np.ndarray, slope: float, size: float, k: int = k) -> None:
            numeric = []
            for h in np.multiply(STEPS, max(size, 1.0)):
                with np.errstate(all="ignore"):
                    up, down = (float(at(f, k, sign * h * direction)) for sign in (1, -1))
                numeric.append((up - down) / (2 * h))
                # Rounding in f limits what a difference can show, but is no excuse at the smaller steps.
                noise = 1e-10 * max(abs(up), abs(down)) / max(size, 1.0)
                if (
                    np.isfinite(numeric[-1])
                    and abs(slope - numeric[-1]) <= rtol * abs(numeric[-1]) + noise + 1e-12
                ):
                    return
            source = "claimed" if claimed else "computed"
            raise AssertionError(
                f"wrong gradient for {where}: {source} {slope:.9g}, but differences give {numeric[0]:.9g}"
            )

        entries = (
            np.arange(x.size) if x.size <= MOST_ENTRIES else np.sort(rng.choice(x.size, MOST_ENTRIES, False))
        )
        for unit, part in (
            [(1, "the real part of "), (1j, "the imaginary part of ")] if x.dtype.kind == "c" else [(1, "")]
        ):
            along = (slopes / unit).real
            for entry in entries:
                direction = np.zeros(x.shape, x.dtype)
                direction.flat[entry] = unit
                index = ", ".join(map(str, np.unravel_index(entry, x.shape))) if x.ndim else ""
                where = f"{part}{name} at index [{index}]" if index else part + name
                compare(where, direction, along.flat[entry], abs(x.flat[entry]))
            if x.size > MOST_ENTRIES:
                direction = rng.standard_normal(x.shape) / np.sqrt(x.size)
                compare(
                    f"{part}{name} along a random direction", unit * direction, np.sum(along * direction), 1.0
                )


def _first_parameter(f: Any) -> str:
    code = getattr(f, "__code__", None)
    return code.co_varnames[0] if code and code.co_argcount else "argument"

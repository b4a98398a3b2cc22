"""How numbers and arrays are written, in every kind of output."""

import math
from typing import Any

import numpy as np

MOST_ROWS, MOST_COLUMNS, MOST_ENTRIES = 6, 6, 24


def figure(x: Any) -> str:
    """Six decimals, or five digits of a float32; fewer where the number has no more."""
    if np.iscomplexobj(x):
        return f"{figure(x.real)}{'-' if x.imag < 0 else '+'}{figure(abs(x.imag))}i"
    single = getattr(x, "dtype", None) in (np.float32, np.float16)
    x = float(x)
    if not math.isfinite(x):
        return "NaN" if math.isnan(x) else str(x)
    if x == int(x) and abs(x) < 1e10:
        return str(int(x))
    if not 1e-3 <= abs(x) < (1e5 if single else 1e10):
        digits, exponent = f"{x:.{3 if single else 4}e}".split("e")
        return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"
    if single:
        return f"{x:.5g}"
    text = f"{x:.6f}"
    return (
        text.rstrip("0").rstrip(".") if math.isclose(float(text), x, rel_tol=1e-15, abs_tol=1e-14) else text
    )


def is_small(shape: tuple[int, ...]) -> bool:
    """Whether an array of this shape shows its entries."""
    shape = tuple(n for n in shape if n != 1)
    if len(shape) < 2:
        return 0 < math.prod(shape) <= MOST_COLUMNS + 2
    return (
        len(shape) == 2
        and shape[0] <= MOST_ROWS
        and shape[1] <= MOST_COLUMNS
        and 0 < math.prod(shape) <= MOST_ENTRIES
    )


def norm(x: Any) -> Any:
    """The Euclidean norm, also of entries whose squares would overflow or vanish."""
    x = np.asarray(x)
    wide = np.abs(x.astype(np.result_type(x.dtype, np.float64)))
    peak = wide.max(initial=0)
    found = peak * np.linalg.norm(wide.ravel() / peak) if 0 < peak < np.inf else peak
    return np.float32(found) if x.dtype == np.float32 and 1e-37 < found < 1e38 else found


def shape_text(shape: tuple[int, ...]) -> str:
    return "×".join(f"{n:,}" for n in shape) if len(shape) > 1 else f"{shape[0]:,} entries"


def grid(x: Any) -> list[list[str]]:
    """The rows of a small array. A large one is one cell, with its shape and norm."""
    if not is_small(np.shape(x)):
        return [[f"{shape_text(np.shape(x))}, norm {figure(norm(x))}"]]
    return [[figure(entry) for entry in row] for row in np.atleast_2d(np.squeeze(x))]

"""Formatting numbers and small arrays, so that the table, the derivation and the pictures all agree."""

import math
from decimal import ROUND_HALF_UP, Context, Decimal

import numpy as np
from numpy.typing import ArrayLike

from loopgrad.show import settings
from loopgrad.show.language import translate

MOST_ROWS, MOST_COLUMNS, MOST_ENTRIES = 6, 6, 24  # of a matrix whose entries are shown
LONGEST_VECTOR = 8  # whose entries are shown
BLANK = "_" * 10
"""What a worksheet has in place of an answer. An array of these is formatted like an array of numbers."""


def blanks(shape: tuple[int, ...]) -> np.ndarray:
    """An array with a ``BLANK`` in each entry."""
    return np.broadcast_to(np.array(BLANK), shape)


def answer(x: ArrayLike) -> np.ndarray:
    """A computed value or a gradient as it may be shown: itself, or in a worksheet blanks of its shape."""
    return blanks(np.shape(x)) if settings.current().worksheet else np.asarray(x)


def format_number(x: complex | np.number | np.ndarray) -> str:
    """One number with six decimals, or five significant digits for a float32, or fewer if those are exact.

    The setting ``digits`` gives that many significant digits instead. Very large and very small numbers get
    an exponent.
    """
    if np.asarray(x).dtype.kind == "U":
        return BLANK
    if np.iscomplexobj(x):
        sign = "-" if x.imag < 0 else "+"
        return f"{format_number(x.real)}{sign}{format_number(np.abs(x.imag))}i"
    is_single = getattr(x, "dtype", None) in (np.float32, np.float16)
    value = float(x.real)
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if value == int(value) and abs(value) < 1e10:
        return str(int(value))
    if digits := settings.current().digits:
        # str gives the shortest decimal that is this float, so the 0.1 of a float32 is not 0.100000001.
        return _with_digits(Decimal(str(x.real)), int(digits))
    if not 1e-3 <= abs(value) < (1e5 if is_single else 1e10):
        mantissa, exponent = format(value, ".3e" if is_single else ".4e").split("e")
        return f"{_strip_zeros(mantissa)}e{int(exponent)}"
    if is_single:
        return f"{value:.5g}"
    text = f"{value:.6f}"
    is_exact = math.isclose(float(text), value, rel_tol=1e-15, abs_tol=1e-14)
    return _strip_zeros(text) if is_exact else text


def _with_digits(value: Decimal, digits: int) -> str:
    """``value`` rounded as by hand to at most ``digits`` significant digits, but not before the point."""
    is_plain = -3 <= value.adjusted() < 6
    kept = max(digits, value.adjusted() + 1) if is_plain else digits
    context = Context(prec=kept, rounding=ROUND_HALF_UP)
    rounded = context.plus(value.normalize(Context(prec=settings.MOST_DIGITS)))
    return f"{rounded:f}" if is_plain else f"{rounded:e}".replace("+", "")


def _strip_zeros(decimal: str) -> str:
    return decimal.rstrip("0").rstrip(".")


def is_small(shape: tuple[int, ...]) -> bool:
    """Whether an array of this shape is shown entry by entry. Axes of size 1 do not count."""
    shape = tuple(size for size in shape if size != 1)
    entries = math.prod(shape)
    if len(shape) < 2:
        return 0 < entries <= LONGEST_VECTOR
    return (
        len(shape) == 2 and shape[0] <= MOST_ROWS and shape[1] <= MOST_COLUMNS and 0 < entries <= MOST_ENTRIES
    )


def norm(x: np.ndarray) -> np.floating:
    """The Euclidean norm, scaled by the largest entry so that no square overflows or underflows.

    The norm of a float32 array is a float32 if it fits in one, so that it is printed with as few digits.
    """
    x = np.asarray(x)
    if x.dtype.kind == "U":
        return x.flat[0] if x.size else np.float64(0)  # the norm of blanks is a blank
    sizes = np.abs(x.astype(np.result_type(x.dtype, np.float64)))
    peak = sizes.max(initial=0)
    result = peak * np.linalg.norm(sizes.ravel() / peak) if 0 < peak < np.inf else peak
    return np.float32(result) if x.dtype == np.float32 and 1e-37 < result < 1e38 else result


def shape_text(shape: tuple[int, ...]) -> str:
    """A shape for readers: "8×64", or "64 entries" for a vector."""
    if len(shape) > 1:
        return "×".join(f"{size:,}" for size in shape)
    return translate("{count:,} entries", count=shape[0])


def entry_grid(x: np.ndarray) -> list[list[str]]:
    """The formatted entries of a small array, row by row.

    A large array gives one cell: its shape and norm.
    """
    if not is_small(np.shape(x)):
        return [
            [translate("{shape}, norm {norm}", shape=shape_text(np.shape(x)), norm=format_number(norm(x)))]
        ]
    return [[format_number(entry) for entry in row] for row in np.atleast_2d(np.squeeze(x))]

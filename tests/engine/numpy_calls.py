"""Every supported call, as an expression in ``a`` and ``b``: arrays (..., 3, 4) with entries near 1.

A family shares one compiled step. Those in ``ROWWISE`` treat each row of a batch by itself.
"""

import numpy as np

import loopgrad as lg

CONSTANTS = {
    "w": np.sin(np.arange(20.0) ** 2).reshape(4, 5),
    "u": np.cos(np.arange(4.0)),
    "eye": np.eye(3),
    "ids": np.array([2, 0, 2, -1]),
    "keep": np.array([True, False, True, True]),
}

ROWWISE = {
    "arithmetic": [
        "a + b", "a - b", "a * b", "a / b", "a**b", "-a", "+a", "abs(a - 1)",
        "2 - a", "2.5 / a", "2**a", "u * a", "u - a", "u / a", "3 * a % b", "3 * a // b * a",
        "a**-1", "a**0.5", "(a - 1)**2", "(a - 1)**3", "(a - 1)**4", "a**-2", "a**1.7",
        "a * b[..., :1]", "a + b[..., :1, :]",
        "np.add(a, 1) * np.subtract(1, b)", "np.divide(np.multiply(a, 3), np.negative(b))",
    ],
    "logic": [
        "a < b", "a <= 1", "a > b", "1 >= a", "np.floor(2 * a) == np.floor(2 * b)", "np.floor(2 * a) != 1",
        "(a > 1) & (b > 1)", "(a > 1) | keep", "(a > 1) ^ (b > 1)", "~(a > 1)",
        "np.logical_and(a > 1, b > 1)", "np.logical_or(a > 1, b > 1)", "np.logical_xor(a > 1, keep)",
        "np.logical_not(a > 1)", "(a > b) * a",
        "np.isnan(np.where(a > 1, np.nan, a))", "np.isfinite(np.where(a > 1, -np.inf, a))",
        "np.maximum(a, b)", "np.maximum(1, a)", "np.minimum(a, b)", "np.minimum(a, 1)",
        "np.clip(a, 0.8, 1.2)", "np.clip(a, b - 0.2, b + 0.2)", "np.clip(a, None, b)", "a.clip(0.9, None)",
        "np.where(a > b, a * a, b)", "np.where(keep, a, 0)",
        "(5 * a - 5).astype(np.int64)", "(5 * a).astype(np.int32) * 2 + 1", "a.astype(np.float64)",
    ],
    "functions": [
        "np.exp(a)", "np.expm1(a - 1)", "np.log(a)", "np.log1p(a - 1)", "np.log2(a)", "np.log10(a)",
        "np.logaddexp(a, b)", "np.sqrt(a)", "np.square(a)", "np.reciprocal(a)", "np.power(a, b)",
        "np.abs(a - 1)", "np.sign(a - 1) * b", "np.floor(4 * a - 4) * b", "np.sin(9 * a)", "np.cos(9 * a)",
        "np.tan(a - 1)", "np.arctan(5 * a - 5)", "np.sinh(3 * a - 3)", "np.cosh(3 * a - 3)",
        "np.tanh(3 * a - 3)",
    ],
    "loopgrad's own": [
        "lg.sigmoid(4 * a - 4)", "lg.relu(a - 1)", "lg.softplus(4 * a - 4)", "lg.softmax(a)",
        "lg.softmax(a, axis=-2)", "lg.log_softmax(a)", "lg.logsumexp(a)", "lg.logsumexp(a, axis=-2)",
        "lg.cross_entropy(a, np.argmax(b, axis=-1))", "lg.cross_entropy(a, lg.softmax(b))",
        "lg.binary_cross_entropy(4 * a - 4, b / 2)", "lg.take(w, np.argmax(a, axis=-1))",
    ],
    "reductions": [
        "np.sum(a, axis=-1)", "a.sum(axis=(-2, -1), keepdims=True)", "np.sum(a > 1, axis=-1)",
        "np.mean(a, axis=-2, keepdims=True)", "a.mean(-1)", "np.var(a, axis=-1)",
        "a.var(axis=-2, ddof=1, keepdims=True)", "np.std(a, axis=-1, keepdims=True)", "a.std(axis=(-2, -1))",
        "np.prod(a, axis=-1)", "a.prod(axis=-2, keepdims=True)", "np.max(a, axis=-1, keepdims=True)",
        "a.max(axis=(-2, -1))", "np.min(a, axis=-2)", "a.min(-1, keepdims=True)", "np.argmax(a, axis=-1)",
        "a.argmax(axis=-2, keepdims=True)", "np.cumsum(a, axis=-1)", "a.cumsum(-2)", "np.diff(a)",
        "np.diff(a, n=2, axis=-2)", "np.nansum(np.where(keep, a, np.nan), axis=-1)",
        "np.nanmean(np.where(keep, a, np.nan), axis=-1, keepdims=True)", "np.linalg.norm(a, axis=-1)",
        "np.linalg.norm(a, axis=(-2, -1), keepdims=True)", "np.linalg.norm(a - 1, ord=1, axis=-1)",
    ],
    "products": [
        "a @ w", "a @ u", "w[:, :3] @ a", "u[:3] @ a", "a[..., 0, :] @ w", "a @ np.swapaxes(b, -1, -2)",
        "np.matmul(a[..., :3], b)", "np.dot(a, w)", "a[..., 1, :].dot(u)",
        "np.einsum('...ij,jk->...ik', a, w)", "np.einsum('...ij,...ij->...i', a, b)",
        "np.einsum('...i,...j->...ij', a[..., 0], b[..., 0, :])",
        "np.einsum('...ij,...kj,j->...ki', a, b, u)",
        "np.einsum('...ji', a)", "np.einsum('...ii->...i', a[..., :3])", "np.trace(a, axis1=-2, axis2=-1)",
    ],
    "shapes": [
        "a.reshape(*a.shape[:-2], 2, 6)", "np.reshape(a, (*np.shape(a)[:-2], -1))",
        "np.transpose(a, (*range(np.ndim(a) - 2), a.ndim - 1, a.ndim - 2))", "a.swapaxes(-1, -2)",
        "np.moveaxis(a, -1, -2)", "np.squeeze(a[..., :1], axis=-1)", "a[..., :1, :].squeeze(-2)",
        "np.expand_dims(a, -2)", "np.broadcast_to(a[..., :1], a.shape)", "np.concatenate([a, b, a], axis=-1)",
        "np.concatenate((a, b[..., :1, :]), axis=-2)", "np.stack([a, b], axis=-1)", "np.stack([a, b], -3)",
        "np.hstack([a[..., 0], b[..., 0, :]])", "np.split(a, 2, axis=-1)[1]",
        "np.split(a, [1, 3], axis=-1)[1]", "np.tile(a, 2)", "np.tile(a, (2, 1))", "np.repeat(a, 2, axis=-1)",
        "a.repeat([2, 0, 1], axis=-2)", "np.roll(a, 1, axis=-1)", "np.roll(a, (-1, 6), axis=(-2, -1))",
        "np.flip(a, axis=-1)", "np.pad(a, [(0, 0)] * (a.ndim - 2) + [(1, 0), (1, 2)], constant_values=0.5)",
        "np.zeros_like(a) + b", "np.ones_like(a) * b", "np.full_like(a, 0.3) - b",
    ],
    "indexing": [
        "a[..., 1]", "a[..., -1, :]", "a[..., 1, 2]", "a[..., 1:, :-1]", "a[..., ::2]",
        "a[..., ::-1, 3:0:-2]", "a[..., None, :]", "a[..., ids]", "a[..., [0, 0, 2], :]",
        "a[..., ids, ids[::-1]]", "np.take(a, ids, axis=-1)", "a.take([[0, 1], [1, 1]], axis=-2)",
        "np.take_along_axis(a, np.argmax(b, axis=-1)[..., None], axis=-1)",
        "np.take_along_axis(a, (2 * b).astype(np.int64) % 3, axis=-2)",
    ],
}  # fmt: skip

MIXING = {
    "whole reductions": [
        "np.sum(a)", "a.mean()", "a.mean(axis=0)", "np.var(a)", "np.std(a, axis=0)", "np.prod(a[0])",
        "a.max()", "np.min(a, axis=0)", "np.argmax(a)", "np.cumsum(a) / 9", "np.diff(a, axis=0)",
        "np.linalg.norm(a)", "np.nansum(np.where(keep, a, np.nan))", "np.nanmean(np.where(keep, a, np.nan))",
        "np.outer(a[0], b[1])", "np.diag(a.ravel()[:3])", "np.diag(a.reshape(-1, 4), 1)", "np.trace(a)",
        "a.trace(1)", "a.ravel() @ b.ravel()", "np.dot(a[..., 0].T, b[..., 1])",
        "np.einsum('ij,ik', a.reshape(-1, 4), b.reshape(-1, 4))",
    ],
    "whole shapes": [
        "a.T", "np.transpose(a)", "a.transpose()", "np.ravel(a)", "a.reshape(2, -1)", "np.moveaxis(a, 0, -1)",
        "np.squeeze(a[None, :1])", "np.broadcast_to(a, (2, *a.shape))", "np.concatenate([a, b])",
        "np.stack([a, b])", "np.vstack([a, b[:1]])", "np.split(a, [1])[1]", "np.tile(a, (2, 1, 1, 1))",
        "np.repeat(a, 2)", "np.roll(a, 5)", "np.flip(a)", "np.pad(a, 1)", "np.take(a, ids)", "a[0]",
        "a[::-1]", "a[ids]", "a[ids[:, None], ids]", "a[np.argmax(b, axis=0)[0]]", "a.ravel()[np.argmax(b)]",
    ],
}  # fmt: skip

# These may run by the NumPy loop, with a warning.
EXEMPT = {
    "linear algebra": [
        "np.linalg.solve(a[..., :3] + 3 * eye, b)", "np.linalg.solve(a[..., :3] + 3 * eye, u[:3])",
        "np.linalg.inv(a[..., :3] + 3 * eye)", "np.linalg.slogdet(a[..., :3] - 5 * eye)[1]",
        "np.linalg.slogdet(a[..., :3] - 5 * eye)[0]",
    ],
    "boolean indexing": ["a[..., keep]", "np.sum(a[b > 1])"],
}  # fmt: skip

FAMILIES = ROWWISE | MIXING | EXEMPT


def function(call, dtype):
    constants = {name: c.astype(dtype) if c.dtype.kind == "f" else c for name, c in CONSTANTS.items()}
    return eval(f"lambda a, b: {call}", {"np": np, "lg": lg, **constants})

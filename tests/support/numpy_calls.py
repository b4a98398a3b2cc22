"""Every supported call, as an expression in ``a`` and ``b``: arrays (..., 3, 4) with entries near 1.

A family shares one compiled step. Those in ``ROWWISE`` treat each row of a batch by itself.
"""

import numpy as np
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view

import loopgrad as lg

CONSTANTS = {
    "w": np.sin(np.arange(20.0) ** 2).reshape(4, 5),
    "u": np.cos(np.arange(4.0)),
    "eye": np.eye(3),
    "knots": np.array([0.6, 0.9, 1.0, 1.3]),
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
    "small matrices": [
        "np.linalg.solve(a[..., :3] + 3 * eye[::-1], b)", "np.linalg.solve(a[..., :3] + 3 * eye, u[:3])",
        "np.linalg.inv(a[..., :2, :2] + 3 * eye[1:, :2])", "np.linalg.slogdet(a[..., :3] - 5 * eye)[1]",
        "np.linalg.slogdet(a[..., :3] - 5 * eye)[0]", "np.linalg.det(a[..., :3])",
        "np.linalg.matrix_power(a[..., :3] / 3, 5)",
        "np.linalg.matrix_power(a[..., :2, :2] + eye[1:, 1:], -2)",
        "np.linalg.vector_norm(a, axis=(-2, -1), ord=3)",
    ],
    "factors": [
        "np.linalg.cholesky(a[..., :3] + 3 * eye)", "np.linalg.qr(a[..., :2, :3] + 2 * eye[:2]).R",
        "lg.solve_triangular(a[..., :3] + eye, b, lower=True)",
        "np.linalg.qr(a[..., :2] + 2 * eye[:, :2]).Q", "np.linalg.cholesky(b[..., 1:] + 3 * eye, upper=True)",
    ],
    "matrix exponential": [
        "lg.expm(a[..., :2, :2] - b[..., 1:, 1:3] / 2)",
    ],
    "complex": [
        "parts((a + 1j * b) * (b - 2j) / (1j + a))", "parts(np.exp(1j * a - b))", "np.log(a * 1j - b).imag",
        "parts(np.sqrt(1j * b - a).conj())", "np.angle(a - 1 + 1j * b)", "abs(a + 1j * b)",
        "parts((a + 1j) ** (1j * b))", "np.real((a * 1j + b) @ (w + 1j * w[::-1]))",
        "parts(np.where(keep, a * 1j, b)[..., ::-1].sum(-2) ** 2)", "parts(np.tanh(a + 0.5j * b))",
    ],
    "more complex": [
        "parts(np.expm1(1j * a - b))", "parts(np.sin(a + 1j * b) + np.cos(b - 1j * a))",
        "parts(np.sinh(a + 1j) * np.cosh(1j * b + 1))", "parts(np.vecdot(a + 1j * b, b - 1j))",
        "parts(np.linalg.solve(a[..., :2, :2] + 3j * eye[1:, :2], b[..., :2, :]))",
    ],
    "more functions": [
        "np.arcsin(a - 1)", "np.arccos(a - 1)", "np.arctan2(a - 1, b - 1)", "np.arcsinh(5 * a - 5)",
        "np.arccosh(a + 0.6)", "np.arctanh(a - 1)", "np.hypot(a, b)", "np.exp2(a)", "np.cbrt(a + b)",
        "np.logaddexp2(a, b)", "np.fmax(a, np.where(keep, b, np.nan))", "np.fmin(a, b)", "np.sinc(a - 0.9)",
        "np.heaviside(np.floor(3 * a - 3), b)", "np.nan_to_num(np.where(keep, a, np.nan), nan=2)",
        "np.deg2rad(a)", "np.rad2deg(a)", "np.copysign(a, b - 1)", "np.float_power(a, b)",
    ],
    "whole numbers and choices": [
        "np.ceil(4 * a) * b", "np.trunc(4 * a - 4) * b", "np.rint(4 * a) * b", "np.round(a, 1) * b",
        "np.round(90 * a, -1)", "np.fmod(3 * a - 3, b)",
        "(9 * a).astype(np.int32) << (3 * b).astype(np.int32)",
        "(90 * a - 90).astype(np.int64) >> 2", "np.select([a > 1.2, b > 1], [a * a, b], 0.5)",
        "np.interp(a, knots, u)", "np.interp(b[..., 0], knots, u, left=2, period=0.85)",
        "np.searchsorted(knots, a)", "np.isclose(a, b, atol=0.2)", "np.polyval(u, a)",
    ],
    "special": [
        "sp.expit(4 * a - 4)", "sp.logit(a / 2)", "sp.log_expit(4 * a - 4)", "sp.gammaln(9 * a)",
        "sp.digamma(a)", "sp.betaln(a, 9 * b)", "sp.erf(3 * a - 3)", "sp.erfc(3 * a - 3)",
        "sp.erfcx(3 * a - 3)",
        "sp.ndtr(5 * a - 5)", "sp.log_ndtr(9 * a - 9)", "sp.xlogy(a, b)", "sp.xlog1py(a, b)",
        "sp.gamma(2 * a)", "sp.erfinv(a - 1)", "sp.ndtri(a / 2)",
    ],
    "assignment": [
        "put(a, s[..., 1], b[..., 0])", "put(a, s[..., 1:, ::-2], 2)",
        "put(a, s[..., 0, 1:3], b[..., 1, :2])",
        "put(a, s[..., ids], b)", "put(a, s[..., ids % 3, ids], b[..., 0, :])", "put(a, b > 1, 0)",
        "put(np.zeros_like(a), s[..., keep], b[..., :3])", "add(a, s[..., 1, :], b[..., 0, :])",
        "add(a, s[..., ids], b)", "add(a, s[..., 2, 3], b[..., 0, 0])", "add_at(a, s[..., ids], b)",
        "put(a, (*rows(a), b[..., 0].argmax(-1)), b[..., 1, :])",
        "add(a, (*rows(a), b[..., 0].argmax(-1), b[..., 0, :].argmin(-1)), b[..., 1, 1])",
    ],
    "more products": [
        "np.tensordot(a, w, 1)", "np.tensordot(a, w[:, :3], ([-2, -1], [1, 0]))", "np.inner(a, u)",
        "np.vecdot(a, b)", "np.kron(a, u[:2])", "np.cross(a[..., :3], b[..., 1:])", "np.cross(a, b, axis=-2)",
        "np.cumprod(a, -1)", "a.cumprod(-2)", "windows(a, 2, -1)", "windows(a, (2, 3), (-2, -1))",
    ],
    "statistics": [
        "np.nanvar(np.where(keep, a, np.nan), -1)", "np.nanstd(np.where(keep, a, np.nan), -1, ddof=1)",
        "np.nanmax(np.where(keep, a, np.nan), -1)", "np.nanmin(a, -2)", "np.ptp(a, -1)",
        "np.average(a, -1, b + 1)", "np.average(a, -1, knots)", "np.count_nonzero(a > 1, axis=-1)",
        "a.std(-1, ddof=np.int64(1))", "np.linalg.norm(a, np.float64(3), -1)",
        "np.linalg.norm(a, axis=-1)**2",
        "np.sort(a)", "np.argsort(a, -2, stable=True)", "np.partition(a, 1)[..., 1]", "np.median(a, -1)",
        "np.median(a, (-2, -1), keepdims=True)", "np.gradient(a, axis=-1)",
        "np.gradient(a, 0.5, axis=-2, edge_order=2)", "np.gradient(a, knots, axis=-1, edge_order=2)",
    ],
    "more shapes": [
        "np.tril(a)", "np.triu(a, 1)", "np.atleast_1d(a)", "np.append(a, b, -1)",
        "np.block([[a, b], [b, a]])",
        "np.array_split(a, 3, -1)[0]", "np.rot90(a, 3, (-2, -1))", "np.rollaxis(a, -1, -2)",
        "np.linspace(a, b, 3, axis=-1)", "np.linspace(0, a, 2, False, axis=-1)",
        "np.broadcast_arrays(a[..., :1], b)[0]", "np.matrix_transpose(a)",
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
if hasattr(np, "unstack"):  # from NumPy 2.1
    ROWWISE["more shapes"].append("np.unstack(a, axis=-1)[1]")

MIXING = {
    "whole reductions": [
        "np.sum(a)", "a.mean()", "a.mean(axis=0)", "np.var(a)", "np.std(a, axis=0)", "np.prod(a[0])",
        "a.max()", "np.min(a, axis=0)", "np.argmax(a)", "np.cumsum(a) / 9", "np.diff(a, axis=0)",
        "np.linalg.norm(a)", "np.nansum(np.where(keep, a, np.nan))", "np.nanmean(np.where(keep, a, np.nan))",
        "np.outer(a[0], b[1])", "np.diag(a.ravel()[:3])", "np.diag(a.reshape(-1, 4), 1)", "np.trace(a)",
        "a.trace(1)", "a.ravel() @ b.ravel()", "np.dot(a[..., 0].T, b[..., 1])",
        "np.einsum('ij,ik', a.reshape(-1, 4), b.reshape(-1, 4))",
    ],
    "whole windows and stacks": [
        "np.convolve(a.ravel(), b.ravel()[:4])", "np.convolve(u, a.ravel(), 'same')",
        "np.correlate(a.ravel(), b.ravel()[:5])", "np.correlate(b.ravel()[:4], a.ravel(), 'same')",
        "np.correlate(a.ravel(), u, 'full')", "np.kron(a[0], b[1])", "np.vdot(a, b)", "np.cumprod(a[0])",
        "np.linalg.multi_dot([a.reshape(-1, 4), w, w.T])", "np.linalg.multi_dot([u, w, w.T, u])",
        "np.atleast_2d(a.ravel())", "np.atleast_3d(a[0])", "np.append(a, 1)", "np.dstack([a, b])",
        "np.column_stack([a.ravel(), b.ravel()])", "np.hsplit(a, [1])[1]", "np.vsplit(a, [1])[0]",
        "np.flipud(a)", "np.fliplr(a)", "np.rot90(a)", "np.gradient(a)[0]", "np.median(a)",
        "np.cov(a[0])", "np.cov(a[0], b[1], rowvar=False, bias=True)", "np.trapezoid(a, b, axis=1)",
        "np.trapezoid(a, dx=0.5)", "np.delete(a, [0, -1], -1)", "np.delete(a, 2)", "np.diagflat(a[0, 0], 1)",
        "np.stack(np.meshgrid(a[0, 0], b[0]))", "np.subtract.outer(a[0], b[0, 0])",
        "np.cov(a.ravel(), ddof=2)", "a.reshape(-1, 4)[np.tril_indices_from(a.reshape(-1, 4))]",
        "a.reshape(-1, 4)[np.triu_indices_from(a.reshape(-1, 4), 1)]",
        "np.meshgrid(a[0, 0], u, indexing='ij', sparse=True)[0]", "np.multiply.outer(u, a[0])",
        "np.trapezoid(a, b.ravel()[:4])", "np.delete(a, s[::2], -1)",
        "np.sort(a, None)",
        "np.interp(a, np.sort(b.ravel()[:3]), b.ravel()[3:6])", "put(a, np.argmax(b) % 3, b[0])",
        "add(a, s[..., np.argmax(b) % 4], 1)", "put(a, ids[:, None] % 3, b[0])",
        "np.bincount(ids % 4, a.ravel()[:4], 5)", "np.bincount((b.ravel() > 1) * 2, a.ravel(), minlength=4)",
    ],
    "whole shapes": [
        "a.T", "np.transpose(a)", "a.transpose()", "np.ravel(a)", "a.reshape(2, -1)", "np.moveaxis(a, 0, -1)",
        "np.squeeze(a[None, :1])", "np.broadcast_to(a, (2, *a.shape))", "np.concatenate([a, b])",
        "np.stack([a, b])", "np.vstack([a, b[:1]])", "np.split(a, [1])[1]", "np.tile(a, (2, 1, 1, 1))",
        "np.repeat(a, 2)", "np.roll(a, 5)", "np.flip(a)", "np.pad(a, 1)", "np.take(a, ids)", "a[0]",
        "a[::-1]", "a[ids]", "a[ids[:, None], ids]", "a[np.argmax(b, axis=0)[0]]", "a.ravel()[np.argmax(b)]",
    ],
}  # fmt: skip

# The exports refuse these. Boolean indexing also runs by the NumPy loop, with a warning.
EXEMPT = {
    "spectra": [
        "np.linalg.eigh(a[..., :3] + eye * u[:3])[0]", "np.linalg.eigh(a[..., :3] + eye * u[:3], 'U')[1]**2",
        "np.linalg.svd(a, compute_uv=False)", "np.linalg.svd(a + 2 * w.T[:3], False).Vh**2",
        "np.linalg.svd(a.mT + 2 * w[:, :3], full_matrices=False).U**2", "np.linalg.pinv(a + 2 * w.T[:3])",
        "np.linalg.pinv(a.mT, 0.45)", "np.linalg.norm(a, 2, (-1, -2))", "np.linalg.matrix_norm(a, ord='nuc')",
        "np.linalg.lstsq(a.reshape(-1, 2) - 1, b.reshape(-1, 2))[0]",
        "np.linalg.lstsq(a.reshape(-1, 2) - 1, b.ravel()[::2])[1]",
    ],
    "Fourier": [
        "parts(np.fft.fft(a + 1j * b))", "parts(np.fft.ifft(a, 4, -2, 'ortho'))", "parts(np.fft.rfft(a, 3))",
        "np.fft.irfft(a + 1j * b)", "np.fft.irfft(a + 1j * b, 5, norm='forward')", "abs(np.fft.fft2(a))",
        "np.fft.irfft2(np.fft.rfft2(a) * np.fft.rfftn(b, axes=(-2, -1)))", "np.fft.hfft(a + 1j * b, 9)",
        "parts(np.fft.ihfft(a))", "np.fft.fftshift(a, (-1, -2)) * np.fft.ifftshift(b, -2)",
    ],
    "boolean indexing": ["a[..., keep]", "np.sum(a[b > 1])"],
}  # fmt: skip

FAMILIES = ROWWISE | MIXING | EXEMPT


def put(a, index, value):
    a = np.copy(a)  # an array, also of a NumPy scalar
    a[index] = value
    return a


def add(a, index, value):
    a = np.copy(a)  # an array, also of a NumPy scalar
    a[index] += value
    return a


def add_at(a, index, value):
    np.add.at(a := a.copy(), index, value)
    return a


def parts(z):
    return np.stack([z.real, z.imag], -1)


def rows(a):
    return [np.arange(n) for n in a.shape[:-2]]


NAMES = {"np": np, "lg": lg, "sp": scipy.special, "s": np.s_, "windows": sliding_window_view}
NAMES |= {f.__name__: f for f in (put, add, add_at, parts, rows)}


def function(call, dtype):
    constants = {name: c.astype(dtype) if c.dtype.kind == "f" else c for name, c in CONSTANTS.items()}
    return eval(f"lambda a, b: {call}", NAMES | constants)

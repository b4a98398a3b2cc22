"""Each translation rule against PyTorch, in value and gradient, at ties, kinks and other edges."""

import re
import warnings

import pytest

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402

from loopgrad.torch.recording import record  # noqa: E402
from loopgrad.torch.recording.events import Call  # noqa: E402
from loopgrad.torch.translation.rules import RULES, name_of, without_writes  # noqa: E402
from loopgrad.torch.translation.views import VIEWS  # noqa: E402
from tests.support.torch_oracle import assert_translates  # noqa: E402

INF, NAN = float("inf"), float("nan")


def tensors(seed):
    """The names that the cases use. The edges are in the same places for every seed."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def ids(high, *shape):
        return torch.randint(high, shape, generator=generator)

    square = normal(2, 3, 3)
    floats = {
        "a": torch.tensor([[0, 1, -1, 1], [0.5, -3, 3, 0], [2.5, 2.5, -0.5, 30]]).double(),
        "b": torch.tensor([[0, 1, 2, -1], [0.5, 0.5, 0, -2], [1, 2.5, 3, -30]]).double(),
        "e": torch.tensor([[INF, -INF, NAN, 0], [1, NAN, -INF, -INF], [0, 0, 0, 0]]).double(),
        "x": normal(3, 4),
        "p": normal(3, 4).sigmoid(),
        "f": normal(3, 4).float(),
        "v": normal(4),
        "w": normal(5, 4),
        "s": normal(),
        "z": normal(2, 3, 4),
        "c": torch.complex(normal(3, 4), normal(3, 4)),
        "q": square @ square.mT + torch.eye(3),
    }
    others = {"i": ids(4, 3, 4), "k": ids(3, 5), "y": ids(4, 3), "n": ids(3), "j": ids(9, 3, 4).int() - 4}
    return {name: x.requires_grad_() for name, x in floats.items()} | others | {"m": normal(3, 4) > 0}


UNARY = """
    neg abs sign sgn floor ceil trunc round frac exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin
    cos tan sinh cosh tanh asin acos atan asinh atanh sigmoid relu erf erfc erfinv square isnan isinf
    isfinite isposinf isneginf logical_not nan_to_num
"""
BINARY = """
    add sub mul div maximum minimum fmax fmin eq ne lt le gt ge logical_and logical_or logical_xor
"""
ACTIVATIONS = """
    silu mish gelu elu selu celu softplus logsigmoid hardtanh relu6 hardswish leaky_relu softsign glu
    tanhshrink
"""
REDUCTIONS = "sum nansum mean prod amax amin any all argmax argmin logsumexp var std var_mean"

CASES = [
    *[f"torch.{name}(a), torch.{name}(p), torch.{name}(e.detach())" for name in UNARY.split()],
    *[
        f"torch.{name}(a, b), torch.{name}(f, s), torch.{name}(j, v), torch.{name}(e, b).detach()"
        for name in BINARY.split()
    ],
    *[f"F.{name}(a), F.{name}(f)" for name in ACTIVATIONS.split()],
    *[
        f"torch.{name}(a, 1), torch.{name}(z, 0, keepdim=True), torch.{name}(s, 0)"
        for name in REDUCTIONS.split()
    ],
    *"""
    a + 2, 2 - a, a * 0.1, 3 / p, j + 1.5, j * 2, j / 2, i + j, m + m, m * m, m + 1, j.exp(), n * j, s * j
    torch.add(a, b, alpha=2), torch.sub(a, 1, alpha=3), torch.rsub(a, b, alpha=2), a == 1, a != 1, j < 0.5
    a <= 1, a > 1, a >= 1, j & 3, j | 1, j ^ 2, i & j, i | j, i ^ j, ~j, ~m, m & m.flip(0), m ^ m.flip(0)
    [a**n for n in (0, 1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 1.5, 2.0)], j**2, j**5, j**0.5, 2**a, 2**i, i**i
    a.abs() ** b
    a % 2, a % p, j % 3, 5 % (i + 1), j % (i + 1), a.fmod(2), a.fmod(p), j.fmod(3), j // 2, j // (i + 1)
    a.div(p, rounding_mode="floor"), a.div(2, rounding_mode="trunc"), j.div(3, rounding_mode="trunc")
    torch.lerp(a, b, 0.25), torch.lerp(a, b, p), a.addcmul(b, x, value=2), a.addcdiv(b, p, value=0.5)
    torch.atan2(a, p), torch.hypot(a, p), torch.logaddexp(a, b)
    torch.xlogy(p, p), torch.lgamma(p), torch.acosh(p + 1)
    a.clamp(0, 1), a.clamp(min=0), a.clamp(max=1), a.clamp(1, 1), a.clamp(2, 1), e.clamp(0, 1), j.clamp(-1, 2)
    a.clamp(b), a.clamp(None, b), a.clamp(b, b.flip(1)), a.clamp(b, b + 0)
    a.clamp(e), j.clamp(0.5), j.clamp(i)
    a.clamp_min(0), a.clamp_max(1), a.clamp_min(b), a.clamp_max(b), e.relu()
    torch.where(m, a, b), torch.where(m, f, 0), torch.where(m, 1, 0.5)
    torch.where(m, j, v), e.nan_to_num(1, 2)
    a.masked_fill(m, -INF), a.masked_fill(m[0], s), j.masked_fill(m, 2), F.threshold(a, 1, 5)
    F.softplus(a, 2, 1), F.gelu(a, approximate="tanh"), F.elu(a, 2), F.celu(a, 2), F.prelu(a, v)
    F.hardsigmoid(a.float())
    a.float(), f.double(), a.long(), a.bool(), m.float(), j.to(torch.uint8), a.clone(), a.t().contiguous()
    a.sum(), z.sum((0, 2)), m.sum(), j.sum(0), f.sum(dtype=torch.float64), z.mean(), j.prod(), x[:0].sum(0)
    a.max(), a.min(), b.amax(), m.any(), m.all(), m.any((0, 1)), m.all((0,)), a.argmax(), e.argmax(1), m.max()
    a.max(1), a.min(0, keepdim=True), e.max(1), j.max(1), s.max(0), a.detach().aminmax(dim=0)
    a.count_nonzero(), a.count_nonzero(0), z.var(), z.var((0, 1), correction=0), torch.std_mean(x, 0)
    (x * 0 + 1).std(1), (x * 0).norm(), e[2].norm(), F.normalize(a), F.cosine_similarity(a, b)
    [torch.linalg.vector_norm(a, ord, 1) for ord in (0, 1, 2, 3, INF, -INF)], z.norm(dim=(1, 2)), s.norm()
    a.cumsum(1), m.cumsum(0), a.cumprod(1), j.cumprod(0), a.softmax(1), z.log_softmax(0), s.softmax(0)
    a.masked_fill(a > 1, -INF).softmax(1), a.masked_fill(a > 1, -INF).logsumexp(1)
    a.sort(), a.sort(0, descending=True), a.sort(stable=True, descending=True), x.topk(2), x.topk(3, 0, False)
    torch.zeros(2, 3), torch.ones(2, dtype=torch.int32) + n, torch.full((2,), 1.5), torch.zeros(()) + s
    a.new_zeros(2), a.new_ones(2), a.new_full((2,), 3), a.new_empty(2).fill_(1), torch.empty(2).zero_()
    torch.zeros_like(a), torch.ones_like(j), torch.full_like(a, 2)
    torch.empty_like(a).copy_(v), (a * 1).fill_(s)
    torch.arange(4) * a, torch.arange(1, 5), torch.arange(0, 1, 0.25)
    torch.linspace(0, 1, 4) * f, torch.eye(3)
    torch.eye(2, 3), torch.logspace(0, 1, 3), torch.tril_indices(3, 3)
    torch.triu_indices(3, 3), a + torch.tensor(1)
    torch.cat([a, j, f]), torch.cat([torch.empty(0), a], 1), torch.stack([a, b], -1)
    torch.stack([s]), a[:0] * 2
    a.repeat(2, 1, 2), v.repeat(3, 1), a.flip(0, 1), a.roll(1, 1), a.roll(5), a.repeat_interleave(2, 1)
    F.pad(a, (1, 2, 0, 1), value=2), F.pad(a, (-1, 1))
    F.pad(z, (1, 2), "reflect"), F.pad(z, (2, 1), "replicate")
    F.pad(z, (1, 1, 1, 0), "reflect"), F.pad(z, (1, 1, 1, 0), "replicate"), F.pad(z, (1, 1), "circular")
    a.tril(), z.triu(1), a.tril(-1), v.diag()
    a.diag(1), x.diag_embed(1), x.diag_embed(-1, 0, 2), q[0].trace()
    a[1], a[-1, 1:], a[:, ::2], a[None, ..., None], z.permute(2, 0, 1)
    z.mT, a.t(), a.unbind(1), a[...], a[5:]
    a.split(3, 1), a.split([1, 2]), a.chunk(2, 1), a.unsafe_chunk(2), a.unsafe_split_with_sizes([1, 3], 1)
    a.view(-1), z.reshape(4, 6), a.t().reshape(-1)
    a[:1].squeeze(), a[:1].squeeze(0), z[:1, :1].squeeze((0, 1))
    v.expand(2, 4) * 1, a.diagonal(1) * 1, z.diagonal(-1, 2, 0), z.unfold(2, 2, 2) * 1, a.narrow(1, 1, 2)
    a[k], a[:, y], a[y % 3, y], a[torch.arange(3), y], z[:, k, k]
    z[k % 2, :, k], a[k - 3], a[n] * 1, z[:, n, n] * 1
    a[a > 0], a[:, a[0] > 0], a.masked_select(a > 0), (a > 0).nonzero()
    a.take(k), a[[0, 2]], a[torch.tensor(1)] * 1
    a.index_select(0, k), a.index_select(1, n), a.gather(1, i), a.gather(0, i[:2, :3] % 3), F.one_hot(y, 4)
    F.embedding(i, w), F.embedding(i, w, padding_idx=1)
    a.take_along_dim(i, 1), a.repeat_interleave(a[:, 0].long(), 0)
    a.index_put((k,), w), a.index_put((k,), w, accumulate=True)
    a.index_put((m,), s), a.index_put((y % 3, y), v[:3])
    a.index_put((a > 1,), v), a.index_put((m,), s, accumulate=True)
    a.index_put((m[:, 0],), s), a.index_put((k,), v)
    a.index_add(0, k, w, alpha=2), a.index_copy(0, k, w), a.index_fill(1, y, 7)
    a.scatter(1, i, b), a.scatter(1, i[:2], 7)
    a.scatter_add(1, i, b), a.scatter_add(0, i[:2, :3] % 3, b[:2, :3])
    x @ w.T, x @ v, v @ v, v @ w.T, z @ w.T, z @ v
    z @ z.mT, x @ z.mT, torch.vdot(v, v), i @ i.T, torch.outer(v, v)
    F.linear(z, w, w[:, 0]), F.linear(z, w, w.sum(1)), F.linear(x, w)
    F.linear(v, w, w.sum(1)), F.linear(z.transpose(0, 1), w)
    torch.addmm(s, x, w.T, beta=2, alpha=3), torch.addmm(e[:, :1], x, w.T, beta=0), torch.addmv(a[:, 0], x, v)
    torch.baddbmm(q, z, z.mT, beta=2), z[None].expand(2, -1, -1, -1) @ z.mT
    torch.linalg.cross(x[:, :3], a[:, 1:])
    torch.einsum("abi,ji->abj", z, w), torch.einsum("abi,bi->ab", z, x)
    torch.bmm(x.expand(2, 3, 4), w.T.expand(2, 4, 5))
    torch.linalg.solve(q, z), torch.linalg.solve(q, z[..., 0])
    torch.linalg.solve(q, z.mT, left=False), q.inverse()
    torch.linalg.cholesky(q), torch.linalg.cholesky(q, upper=True), q.det(), q.slogdet(), q.logdet()
    torch.linalg.solve_triangular(q, z, upper=False)
    torch.linalg.solve_triangular(q, z.mT, upper=True, left=False)
    torch.cholesky_solve(z, q.tril()), torch.cholesky_solve(z, q.triu(), upper=True)
    F.layer_norm(z, (4,), v, v * 2), F.layer_norm(z, (3, 4)), F.group_norm(x, 2, v, v), F.rms_norm(z, (4,), v)
    F.batch_norm(x, v.detach(), p[0].detach(), v, v), F.batch_norm(z, None, None, training=True)
    F.instance_norm(z)
    F.batch_norm(x, mean := v.detach() * 1, spread := p[0].detach() * 1, v, None, True), mean, spread
    torch._weight_norm(x, p[:, :1].contiguous(), 0)
    F.conv1d(z, q, v[:2], padding=2), F.conv_transpose1d(z, q.transpose(0, 1), v[:2], 2, 1, 1)
    F.max_pool2d(a[None], 2), F.max_pool2d(b[None, None], 3, 1, 1), F.max_pool1d(a, 2)
    F.max_pool2d(e[None], 2, 1)
    F.max_pool2d(z, (2, 3), 2, ceil_mode=True), F.max_pool2d(a[None] * 0, 2, 1, 1)
    F.avg_pool2d(z, 2), F.avg_pool2d(z[None], 3, 2, 1), F.avg_pool1d(z, 2, 1)
    torch.fft.rfft(x), torch.fft.rfft(x, dim=0, norm="ortho"), torch.fft.fft(x)
    torch.fft.ifft(x), torch.fft.rfft2(z)
    torch.fft.fft2(c, norm="forward"), torch.fft.ifft(c, dim=0), torch.fft.irfft(c), torch.fft.irfft(c, 7)
    torch.fft.irfft2(torch.fft.rfft2(z) * c[:, :3], (3, 4)), torch.fft.irfft2(c), torch.fft.hfft(c)
    torch.linalg.eigvalsh(q), torch.linalg.eigvalsh(z[..., :3], "U"), torch.linalg.svdvals(z)
    torch.linalg.svdvals(w.detach()), torch.linalg.eigvalsh(q.detach())
    torch.linalg.qr(w), torch.linalg.qr(z), torch.linalg.qr(q), torch.linalg.qr(w.detach(), "r")
    torch.linalg.qr(q.triu()), torch.linalg.qr(-q.triu())
    F.mse_loss(a, b), F.l1_loss(a, b)
    F.huber_loss(a, b, "sum", 2), F.smooth_l1_loss(a, b, reduction="none", beta=2)
    F.binary_cross_entropy_with_logits(a, p)
    F.binary_cross_entropy_with_logits(a, p, pos_weight=p[0].detach())
    F.binary_cross_entropy(p, m.double()), F.binary_cross_entropy(p, p.flip(0), b.detach(), reduction="sum")
    F.cross_entropy(x, y), F.cross_entropy(x, y, p[0].detach(), ignore_index=1)
    F.nll_loss(v, n, reduction="none")
    F.cross_entropy(z, i[:2] % 3, reduction="none"), F.cross_entropy(x, y, label_smoothing=0.1)
    F.cross_entropy(x, p)
    torch.add(a.detach(), 1, out=torch.empty(3, 4)), (f * 1).add_(x), (a * 1).pow_(2)
    (a * 1).unsqueeze_(0), (a * 1).t_()
    F.dropout(x), F.dropout(x.t(), 0.3), F.dropout(x), F.dropout1d(z), F.alpha_dropout(x, training=True)
    torch.rand(3), torch.rand(3), torch.randn(3), torch.randn(16)
    torch.randn(16), torch.randn_like(x.t()), torch.rand_like(x)
    torch.bernoulli(p), torch.bernoulli(p.float().t())
    torch.empty(3, 4).bernoulli_(p), torch.bernoulli(p.detach(), 0.3)
    torch.randint(5, (3,)), torch.randint(2, 5, (3,)), torch.randint_like(x, 3)
    torch.randint_like(j, 1, 3), F.gumbel_softmax(x, hard=True)
    torch.normal(x), torch.normal(x, 2.0), torch.normal(1.0, p)
    torch.normal(x, p), torch.normal(1.0, 2.0, (3,))
    torch.empty(3).uniform_(-1, 2), torch.empty(3).log_normal_()
    torch.empty(3).cauchy_(), torch.empty(3).random_(4)
    torch.distributions.Normal(x, p).rsample(), torch.distributions.Normal(x, p).log_prob(a)
    a * torch.equal(a, b), a * torch.allclose(a, a)
    torch._assert_async(p.sum() > 0), a * torch._is_any_true(a > 0)
    torch.multinomial(p, 1), torch.distributions.Categorical(logits=z).sample()
    torch.multinomial(p[0], 1, True)
    F.bilinear(x, a[:, :3], z.mT, v[:2]), torch.linalg.matrix_exp(q / 4), p.digamma()
    F.scaled_dot_product_attention(z[None], z[None] * 2, z[None].sin(), is_causal=True)
    F.scaled_dot_product_attention(z[None], z[None], z[None], a[:, :3] > 1, scale=2)
    c * c, c + x, 1 - c, c / (c + 2), c * 1j, f * 1j, c.cfloat() * s
    f * c[0, 0], j * c, -c, c**2, c**-1.5, 1 / c
    c.exp(), c.log(), c.sqrt(), c.sin(), c.cos(), c.tanh(), c.abs(), (c * 0).abs(), torch.where(m, c, 0)
    torch.complex(x, a), torch.polar(p, x), c.real * 1, c.imag * 1, c.conj() * c, c.conj().imag * 1, c[y % 3]
    torch.view_as_real(c * 1).mul_(2), torch.view_as_complex(z[..., :2] * 1).mul_(1j)
    (c * 1).conj().add_(1j) * 1
    c.sum(), c.mean(0), c.cumsum(1), c @ c.mH
    c @ c[0], c[0] @ c[1], c[None] @ c.T[None], F.linear(c, c, c[:, 0])
    torch.cat([c, x]), torch.stack([c, c]), c.flip(0)
    c.repeat(2, 1), c[0].diag(), torch.zeros_like(c).fill_(1j)
    torch.heaviside(a.detach(), b.detach()), p.logit(), a.logit(0.5), a.logit(0.1), a.sinc(), a.deg2rad()
    F.hardshrink(a), F.hardshrink(a, 1), F.softshrink(a), F.softshrink(a, 1), a.rad2deg(), a.logaddexp2(b)
    torch.addr(x, a[:, 0], v, beta=2), torch.block_diag(x, w), a.rot90(), a.select_scatter(v, 0, 1)
    a.index_fill(1, y, s), torch.isin(i, k), torch.bucketize(a, v.sort().values), torch.special.log_ndtr(a)
    torch._safe_softmax(a.masked_fill(a < 2, -INF), 1), F.soft_margin_loss(x, b.detach())
    F.interpolate(z, 7, mode="linear"), F.interpolate(z, scale_factor=2), x.round(decimals=1)
    """.strip().split("\n    "),
]


def function_of(case):
    code = compile(f"({case},)", "<case>", "eval")
    names = [name for name in tensors(0) if re.search(rf"\b{name}\b", case)]
    scope = {"torch": torch, "F": F, "INF": INF, "NAN": NAN}
    return names, lambda *args: eval(code, scope | dict(zip(names, args)))


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("case", CASES)
def test_a_rule_gives_pytorchs_values_and_gradients(case):
    names, f = function_of(case)
    first, second = ([values[name] for name in names] for values in (tensors(0), tensors(1)))
    with warnings.catch_warnings(action="ignore"):  # PyTorch's own, about the variance of one number
        assert_translates(f, *second, recorded_on=first, tolerance=2e-6)


@pytest.mark.slow
def test_the_cases_reach_every_rule():
    reached = set()
    for case in CASES:
        names, f = function_of(case)
        with warnings.catch_warnings(action="ignore"):
            events = record(f, list(map(tensors(0).get, names))).events
        reached |= {name_of(without_writes(call.operator)) for call in events if type(call) is Call}
    # The overloads of an operator that take a number or a tensor share their rule.
    tables = RULES | VIEWS
    functions = {id(tables[name]) for name in reached & tables.keys()}
    assert {name for name, rule in tables.items() if id(rule) not in functions} == {"mkldnn_rnn_layer"}

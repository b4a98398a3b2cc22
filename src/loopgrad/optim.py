"""Optimizers with PyTorch's formulas and defaults: ``params = optimizer.step(params, grads)``."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from loopgrad import compiler, outside, pytree
from loopgrad.autodiff import stop_gradient
from loopgrad.autodiff.hoisting import current_step
from loopgrad.graph import ops
from loopgrad.graph.core import Node, Op, Value, placeholder
from loopgrad.graph.numpy_api.operands import is_weak
from loopgrad.graph.source import tracing_error
from loopgrad.graph.trace import to_graph
from loopgrad.graph.tracer import Tracer
from loopgrad.jitted.state import WholeTrace, tracing, turn_of
from loopgrad.runtime import pool, threads

Rate = float | Callable[[int], float]
"""A learning rate, or a function of the number of steps taken so far."""
Slots = dict[str, list[Value]]
"""Each running average, for each weight."""

_LARGE = 1 << 15  # entries from which an eager update is worth machine code
_HUGE = 1 << 19  # and from which plain descent waits for memory, less so in blocks than in one pass
_MOST_KERNELS = 256
# Where the gradient stays 0, as for a rare word, averages decay into slow subnormal numbers and stay.
_FLUSH_EVERY, _FLUSH_BELOW = 64, 1e-32
_FLOAT = np.dtype(np.float64)
_RATE = Op("learning rate", lambda step, *, lr: np.float64(lr(int(step))), lambda step, *, lr: ((), _FLOAT))
_kernels: dict[Any, compiler.Executable] = {}


class Optimizer(ABC):
    """``step`` keeps running averages for one model. ``init`` and ``update`` leave them to the caller."""

    _watched: ClassVar[tuple[str, ...]] = ("weight_decay",)
    """The settings that a jitted function depends on. The rate and the state reach it with each call."""

    def __init__(self, lr: Rate, weight_decay: float, slots: list[str]) -> None:
        _check_range(math.inf, lr=0 if callable(lr) or type(lr) is Tracer else lr, weight_decay=weight_decay)
        self._lr, self.weight_decay = lr, float(weight_decay)
        self._steps = 0
        trace = current_step() or tracing.get()
        self._made_in = None if trace is None else trace.level  # then it is a local variable like any other
        self._slots: Slots = {name: [] for name in slots}

    @property
    def lr(self) -> Rate:
        _note(self, "_lr")
        return self._lr

    @lr.setter
    def lr(self, lr: Rate) -> None:
        self._set("_lr", lr)

    @property
    def steps(self) -> int:
        """How many steps it has taken."""
        _note(self, "_steps")
        jitted = trace.states.get(id(self)) if (trace := tracing.get()) else None
        return self._steps + (jitted.count if isinstance(jitted, _Jitted) else 0)

    @steps.setter
    def steps(self, steps: int) -> None:
        self._set("_steps", steps)

    def _set(self, attribute: str, value: Any) -> None:
        if (trace := tracing.get()) is not None and (self._made_in is None or self._made_in < trace.level):
            raise tracing_error(
                f"set optimizer.{attribute[1:]} outside the jitted function, where each call reads it"
            )
        _note(self, attribute)
        setattr(self, attribute, value)

    def step(self, params: Any, grads: Any) -> Any:
        """New parameters, in the same nest and float types."""
        leaves, structure = pytree.flatten(params)
        weights = [_as_floats(leaf) for leaf in leaves]
        gradients = _matching(grads, structure, weights)
        trace, watch = tracing.get(), outside.current()
        if trace is not None and watch is not None and watch.knows(self) and not current_step():
            if id(self) not in trace.states:
                trace.states[id(self)] = _Jitted(self, trace, weights)
            results = trace.states[id(self)].step(weights, gradients)  # type: ignore[attr-defined]
        elif trace is not None and self._made_in == (current_step() or trace).level:
            self._prepare(weights)
            results, self._slots = self._updated(self._next_factors(0), weights, gradients, self._slots)
            self._steps += 1
        elif trace is not None or Tracer in map(type, weights + gradients):
            raise _not_here()
        else:
            results = self._in_place(weights, gradients)
        return pytree.unflatten(structure, map(_like, leaves, results))

    def init(self, params: Any) -> dict[str, Any]:
        """The first state for ``update``: the count of steps, and each average nested as ``params`` are."""
        leaves, structure = pytree.flatten(params)
        weights = [_as_floats(leaf) for leaf in leaves]
        zeros = {name: [np.zeros(x.shape, x.dtype) for x in weights] for name in self._slots}
        return {"steps": np.int64(0)} | {name: structure.unflatten(slot) for name, slot in zeros.items()}

    def update(self, params: Any, grads: Any, state: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """``(params, state)`` after one step. It changes nothing, so it can be traced anywhere."""
        leaves, structure = pytree.flatten(params)
        weights = [_as_floats(leaf) for leaf in leaves]
        gradients = _matching(grads, structure, weights)
        self._check_keys(state)
        slots = {name: _matching(state[name], structure, weights, f"state[{name!r}]") for name in self._slots}
        steps: Any = state["steps"] if type(state["steps"]) is Tracer else int(state["steps"])
        try:
            lr = self.lr(steps) if callable(self.lr) else self.lr
        except TypeError:  # a rate in plain Python is asked when the step is known
            if type(steps) is not Tracer:
                raise
            lr = _RATE(steps, lr=self.lr)
        results, slots = self._updated(
            self._factors(_as_python(lr), _as_python(steps + 1)), weights, gradients, slots
        )
        state = {"steps": state["steps"] + 1} | {name: structure.unflatten(x) for name, x in slots.items()}
        return structure.unflatten(map(_like, leaves, results)), state

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as a nest that ``save`` can write."""
        _refuse_under_jit("state_dict")
        return {"steps": self.steps} | pytree.map_leaves(np.copy, self._slots)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _refuse_under_jit("load_state_dict")
        self._check_keys(state)
        self._slots = {name: [np.array(array, order="C") for array in state[name]] for name in self._slots}
        self.steps = int(state["steps"])

    @abstractmethod
    def _update(self, factors: Sequence[Any], p: Value, g: Value, *slots: Value) -> tuple[Value, ...]:
        """The new ``p`` and slots. It may write into plain slots."""

    def _by_parts(self, factors: Sequence[Any], *arrays: Value) -> tuple[Value, ...]:
        """``_update``, for which a complex weight is two real ones, as in PyTorch."""
        if arrays[0].dtype.kind != "c":
            return self._update(factors, *arrays)
        parts = (self._update(factors, *map(part, arrays)) for part in (ops.REAL, ops.IMAG))
        return tuple(map(ops.COMPLEX, *parts))

    def _factors(self, lr: Any, steps: Any) -> tuple[Any, ...]:
        """The numbers that all weights share at step number ``steps``, counted from 1."""
        return (lr,)

    def _in_place(self, weights: list[np.ndarray], gradients: list[np.ndarray]) -> list[np.ndarray]:
        self._prepare(weights)
        factors = self._next_factors(0)
        self.steps = steps = self._steps + 1
        results = []
        for i, (weight, *arrays) in enumerate(zip(weights, gradients, *self._slots.values())):
            if weight.size < _LARGE:
                result, *slots = self._by_parts(factors, weight, *arrays)
                slots = [np.asarray(_flushed(x)) for x in slots] if steps % _FLUSH_EVERY == 0 else []
            elif weight.size >= _HUGE and type(self) is SGD and not (self._slots or self.weight_decay):
                result, slots = pool.empty(weight.shape, weight.dtype), []
                flat = [x.reshape(-1) for x in (weight, *arrays, result)]
                threads.apply(functools.partial(_descend, factors[0]), *flat[:2], out=flat[2])
            else:
                flat = [x.reshape(-1) for x in (weight, *arrays)]
                outputs = self._kernel(len(factors), flat)(np.array(factors), *flat)
                result, *slots = [x.reshape(weight.shape) for x in outputs]
            results.append(result)
            for slot, new in zip(self._slots.values(), slots):
                slot[i] = new
        return results

    def _kernel(self, count: int, arrays: list[np.ndarray]) -> compiler.Executable:
        """``_update`` in one pass over memory, from a vector of ``count`` factors."""
        settings = str([getattr(self, name) for name in self._watched])
        key = type(self), settings, len(arrays), arrays[0].size, arrays[0].dtype
        if (kernel := _kernels.get(key)) is None:
            like = [placeholder((count,), _FLOAT), *arrays]
            graph, _ = to_graph(lambda v, *xs: self._by_parts([*map(_as_python, v)], *xs), like, fixed=True)
            kernel = compiler.Executable(graph, donate={i + 2: i for i in range(1, len(graph.outputs))})
            if len(_kernels) >= _MOST_KERNELS:
                _kernels.clear()
            _kernels[key] = kernel
        return kernel

    def _updated(
        self, factors: Sequence[Any], weights: list[Value], gradients: list[Value], slots: Slots
    ) -> tuple[list[Value], Slots]:
        rows = [
            self._by_parts(factors, p, g, *[x.copy() for x in own])
            for p, g, *own in zip(weights, gradients, *slots.values())
        ]
        slots = {name: [_flushed(row[i]) for row in rows] for i, name in enumerate(slots, 1)}
        return [row[0] for row in rows], slots

    def _next_factors(self, ahead: int) -> tuple[Any, ...]:
        lr = self._lr(self._steps + ahead) if callable(self._lr) else self._lr
        return self._factors(_as_python(lr), self._steps + ahead + 1)

    def _decayed(self, p: Value, g: Value) -> Value:
        return g + self.weight_decay * p if self.weight_decay else g

    def _check_keys(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or set(state) != {"steps", *self._slots}:
            came = list(state) if isinstance(state, Mapping) else f"a {type(state).__name__}"
            raise ValueError(
                f"this {type(self).__name__}'s state has keys {['steps', *self._slots]}, not {came}"
            )

    def _prepare(self, weights: Sequence[Value]) -> None:
        kinds = [(weight.shape, weight.dtype) for weight in weights]
        for slot in self._slots.values():
            if self._steps == 0 and not slot:
                slot.extend(np.zeros(weight.shape, weight.dtype) for weight in weights)
            elif [(x.shape, x.dtype) for x in slot] != kinds:
                known, shapes = [x.shape for x in slot], [weight.shape for weight in weights]
                if known != shapes:
                    raise ValueError(
                        f"one optimizer serves one model: it knows weights shaped {known}, not {shapes}"
                    )
                slot[:] = [x.astype(weight.dtype) for x, weight in zip(slot, weights)]
                self._slots = dict(self._slots)  # so that a jitted program looks at them again


class _Jitted:
    """An optimizer's state in one jitted program, which takes ``count`` steps in a call."""

    def __init__(self, optimizer: Optimizer, trace: WholeTrace, weights: list[Value]) -> None:
        optimizer._prepare(weights)
        self.optimizer, self.trace, self.count = optimizer, trace, 0
        self.slots = {name: [trace.input(x.shape, x.dtype) for x in weights] for name in optimizer._slots}
        self.outputs = [x for slot in self.slots.values() for x in slot]
        self.inputs: list[Node] = [x.node for x in self.outputs]
        self.like = [placeholder(x.shape, x.dtype) for x in weights]
        self.last: Slots | None = None
        self.turn = turn_of(optimizer)

    def step(self, weights: list[Value], gradients: list[Value]) -> list[Value]:
        if any(type(x) is Tracer and x.interpreter.level > self.trace.level for x in weights + gradients):
            raise _not_here()
        self.optimizer._prepare(weights)
        vector = self.trace.input((len(self.optimizer._factors(0.0, 1)),), _FLOAT)
        self.inputs.insert(self.count, vector.node)
        self.count += 1
        factors = [_as_python(x) for x in vector]
        results, self.slots = self.optimizer._updated(factors, weights, gradients, self.slots)
        self.outputs = [x for slot in self.slots.values() for x in slot]
        return results

    def read(self) -> list[Any]:
        optimizer = self.optimizer
        values = [np.array(optimizer._next_factors(i)) for i in range(self.count)]
        if optimizer._slots is not self.last:  # as after load_state_dict
            optimizer._prepare(self.like)
            self.last = optimizer._slots
        for slot in optimizer._slots.values():
            values += slot
        return values

    def write(self, outputs: list[Any]) -> None:
        optimizer, n = self.optimizer, len(self.like)
        for i, slot in enumerate(optimizer._slots.values()):
            slot[:] = outputs[i * n : (i + 1) * n]
        optimizer._steps += self.count


class SGD(Optimizer):
    _watched = ("weight_decay", "momentum", "dampening", "nesterov")

    def __init__(
        self,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        _check_range(math.inf, momentum=momentum, dampening=dampening)
        if nesterov and (dampening or not momentum):
            raise ValueError("nesterov needs a momentum and no dampening")
        super().__init__(lr, weight_decay, ["momentum_buffer"] if momentum else [])
        self.momentum, self.dampening, self.nesterov = float(momentum), float(dampening), nesterov

    def _factors(self, lr: Any, steps: Any) -> tuple[Any, ...]:
        return lr, 1 - self.dampening * (steps > 1)

    def _update(self, factors: Sequence[Any], p: Value, g: Value, *slots: Value) -> tuple[Value, ...]:
        (lr, undamped), g = factors, self._decayed(p, g)
        if not slots:
            return (p - lr * g,)
        damped = g * undamped if self.dampening else g
        velocity = _decay_and_add(slots[0], self.momentum, damped)
        return p - lr * (g + self.momentum * velocity if self.nesterov else velocity), velocity


class RMSprop(Optimizer):
    _watched = ("weight_decay", "alpha", "eps", "momentum", "centered")

    def __init__(
        self,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        _check_range(1, alpha=alpha)
        _check_range(math.inf, eps=eps, momentum=momentum)
        slots = ["square_avg"] + ["grad_avg"] * bool(centered) + ["momentum_buffer"] * bool(momentum)
        super().__init__(lr, weight_decay, slots)
        self.alpha, self.eps, self.momentum, self.centered = (
            float(alpha),
            float(eps),
            float(momentum),
            centered,
        )

    def _update(self, factors: Sequence[Any], p: Value, g: Value, *slots: Value) -> tuple[Value, ...]:
        (lr,), g = factors, self._decayed(p, g)
        variance = _decay_and_add(slots[0], self.alpha, g * g * (1 - self.alpha))
        new = [variance]
        if self.centered:
            new.append(_decay_and_add(slots[1], self.alpha, g * (1 - self.alpha)))
            variance = variance - new[1] * new[1]
        change = g / (np.sqrt(variance) + self.eps)
        if self.momentum:
            change = _decay_and_add(slots[-1], self.momentum, change)
            new.append(change)
        return p - lr * change, *new


class Adam(Optimizer):
    _watched = ("weight_decay", "betas", "eps")
    _decoupled = False

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        _check_range(1, beta1=betas[0], beta2=betas[1])
        _check_range(math.inf, eps=eps)
        super().__init__(lr, weight_decay, ["exp_avg", "exp_avg_sq"])
        self.betas, self.eps = (float(betas[0]), float(betas[1])), float(eps)

    def _factors(self, lr: Any, steps: Any) -> tuple[Any, ...]:
        # Both corrections for the averages' start at 0 are folded into these.
        root = (1 - self.betas[1] ** steps) ** 0.5
        return lr * root / (1 - self.betas[0] ** steps), self.eps * root, 1 - lr * self.weight_decay

    def _update(self, factors: Sequence[Any], p: Value, g: Value, *slots: Value) -> tuple[Value, ...]:
        (rate, eps, kept), (beta1, beta2) = factors, self.betas
        if not self._decoupled:
            g = self._decayed(p, g)
        elif self.weight_decay:
            p = p * kept
        m = _decay_and_add(slots[0], beta1, g * (1 - beta1))
        v = _decay_and_add(slots[1], beta2, g * g * (1 - beta2))
        return p - m / (np.sqrt(v) + eps) * rate, m, v


class AdamW(Adam):
    """Adam whose decay shrinks the weights themselves, and is not added to the gradient."""

    _decoupled = True

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay)


@dataclass(frozen=True)
class CosineSchedule:
    """A rate that rises to ``lr`` over ``warmup`` steps, then falls by half a cosine to 0 at ``steps``."""

    lr: float
    steps: int
    warmup: int = 0

    def __call__(self, step: Any) -> Any:
        rising = self.lr * (step + 1) / (self.warmup + 1)
        done = (step - self.warmup) / max(1, self.steps - self.warmup)
        if type(step) is Tracer:
            return np.where(
                step < self.warmup, rising, self.lr * (1 + np.cos(np.pi * np.minimum(done, 1))) / 2
            )
        return rising if step < self.warmup else self.lr * (1 + math.cos(math.pi * min(done, 1))) / 2


def global_norm(nest: Any) -> Any:
    """The Euclidean norm of all the leaves together. It overflows only if the result itself must."""
    leaves = [_as_floats(leaf) for leaf in pytree.leaves(nest)]
    leaves = [part for x in leaves for part in ((x.real, x.imag) if x.dtype.kind == "c" else [x])]
    if Tracer not in map(type, leaves):
        return math.hypot(*(_norm(leaf.ravel(order="K")) for leaf in leaves))
    # No square of a float32 leaves the range of float64, so only wider leaves need a pass to find a scale.
    leaves = [leaf for leaf in leaves if leaf.size]
    scale: Any = 1.0
    if any(leaf.dtype.itemsize > 4 for leaf in leaves):
        largest = functools.reduce(np.maximum, [np.max(abs(stop_gradient(x))).astype(_FLOAT) for x in leaves])
        scale = np.where((largest > 0) & (largest < np.inf), largest, 1)
        leaves = [leaf.astype(_FLOAT) / scale for leaf in leaves]
    return _as_python(scale * np.sqrt(sum(np.sum(np.square(leaf.astype(_FLOAT))) for leaf in leaves)))


def clip_by_global_norm(grads: Any, limit: float) -> Any:
    """``grads``, scaled down together if their global norm is above ``limit``. A NaN stays a NaN."""
    return clipped(grads, global_norm(grads), limit)


def clipped(grads: Any, norm: Any, limit: float) -> Any:
    """``clip_by_global_norm``, for a caller that has the norm already."""
    if type(limit) is not Tracer and not limit > 0:
        raise ValueError(f"limit must be above 0, not {limit!r}")
    if type(limit) is Tracer:
        limit = ops.CHECK(limit > 0, limit, error=(ValueError, "limit must be above 0"))
    if Tracer in (type(norm), type(limit)):
        over = norm > limit
        factor = _as_python(np.where(over, limit / np.where(over, norm, 1), 1))
    elif norm > limit:
        factor = float(limit) / norm
    else:
        return grads
    return pytree.map_leaves(lambda leaf: leaf * factor, grads)


def _norm(vector: np.ndarray) -> float:
    vector = vector.astype(np.promote_types(vector.dtype, np.float32), copy=False)
    # Short blocks keep the sum accurate, and BLAS from waking threads that would slow the next kernel.
    blocks = (vector[start : start + 8192] for start in range(0, len(vector), 8192))
    with np.errstate(over="ignore", under="ignore"):
        total = sum(float(block @ block) for block in blocks)
    if not 1e-20 < total < math.inf and 0 < (largest := float(np.abs(vector).max(initial=0))) < math.inf:
        return largest * _norm(vector / largest)  # The squares have left the type's range.
    return math.sqrt(total)


def _descend(lr: float, p: np.ndarray, g: np.ndarray, out: np.ndarray) -> None:
    for start in range(0, len(p), _LARGE):
        block = slice(start, start + _LARGE)
        np.subtract(p[block], np.multiply(g[block], lr, out=out[block]), out=out[block])


def _decay_and_add(mean: Value, decay: float, value: Value) -> Value:
    """``mean * decay + value``, in place where both are plain."""
    if type(mean) is not np.ndarray or type(value) is Tracer:
        return mean * decay + value
    mean *= decay
    mean += value
    return mean


def _flushed(x: Value) -> Value:
    if x.dtype == np.complex64:
        return ops.COMPLEX(_flushed(x.real), _flushed(x.imag))
    return np.where(abs(x) < _FLUSH_BELOW, np.float32(0), x) if x.dtype == np.float32 else x


def _as_floats(leaf: Any) -> Value:
    array = Tracer(leaf.interpreter, leaf.node) if type(leaf) is Tracer else np.asarray(leaf)
    if array.dtype.kind not in "fciu":
        raise TypeError(
            f"an array of {array.dtype} is no weight: close over it, pass it apart, "
            "or keep it in a layer's lg.nn.fixed() field"
        )
    return array if array.dtype.kind in "fc" else array.astype(np.float64)


def _as_python(x: Any) -> Any:
    """``x`` as a Python float, or the stand-in for one, which does not widen the float32 that it meets."""
    if type(x) is not Tracer:
        return float(x)
    x = x.astype(_FLOAT)
    return Tracer(x.interpreter, x.node, weak=True)


def _like(leaf: Any, result: Value) -> Any:
    if is_weak(leaf):
        return Tracer(result.interpreter, result.node, weak=True) if type(result) is Tracer else result.item()
    return np.asarray(result) if isinstance(leaf, np.ndarray) and type(result) is not Tracer else result


def _matching(
    nest: Any, structure: pytree.Structure, weights: list[Value], root: str = "grads"
) -> list[Value]:
    """The leaves of ``nest``, in the types of the weights that they belong to."""
    leaves, own = pytree.flatten(nest)
    if own != structure:
        names, given = pytree.leaf_names(structure, "params"), pytree.leaf_names(own, root)
        raise ValueError(
            f"{root} must be nested as params are, with the same fixed fields: {names}, but {given} came"
        )
    leaves = [
        x.astype(w.dtype) if type(x) is Tracer else np.asarray(x, w.dtype) for w, x in zip(weights, leaves)
    ]
    for index, (weight, leaf) in enumerate(zip(weights, leaves)):
        if leaf.shape != weight.shape:
            name = pytree.leaf_names(structure, "params")[index]
            what = "its gradient" if root == "grads" else f"its entry in {root}"
            raise ValueError(f"{name} has shape {weight.shape}, but {what} has shape {leaf.shape}")
    return leaves


def _note(optimizer: Optimizer, attribute: str) -> None:
    if (watch := outside.current()) is not None:
        watch.note(optimizer, attribute)


def _not_here() -> Exception:
    return tracing_error(
        "optimizer.step changes the optimizer, so it cannot be traced in a scan's step, under grad or "
        "vmap, or on a copy; write params, state = optimizer.update(params, grads, state), "
        "from optimizer.init(params)"
    )


def _refuse_under_jit(method: str) -> None:
    if tracing.get() is not None:
        raise tracing_error(f"call optimizer.{method} outside the jitted function, which runs only once")


def _check_range(below: float, **values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < below:
            raise ValueError(f"{name} must be at least 0 and below {below}, not {value!r}")

"""A graph of fixed sizes, printed as C's loops."""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from loopgrad.export.c.library import c_type, function, literal
from loopgrad.export.program import Refused
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, Shape
from loopgrad.graph.loop import Loop
from loopgrad.graph.numerics import as_slices, labels

LONGEST = 90  # characters of an expression that is written into another
MOST_ON_STACK = 2048  # bytes of one array; larger ones lie in the state
TERMS = 4  # that a product adds to a sum between loading and storing it
OPERATORS = {ops.ADD: "+", ops.SUBTRACT: "-", ops.MULTIPLY: "*", ops.DIVIDE: "/"}
OPERATORS |= {ops.LESS: "<", ops.LESS_EQUAL: "<=", ops.EQUAL: "==", ops.NOT_EQUAL: "!="}
_COMBINING = {ops.SUM: ops.ADD, ops.MAX: ops.MAXIMUM, ops.MIN: ops.MINIMUM}
_DECLARATION = re.compile(r"\w+ (v\d+)(\[\d+\])?;$", re.MULTILINE)
Index = Sequence[str]


@dataclass(frozen=True, eq=False)
class Array:
    """A view of a variable in C. NumPy works out views for us, on the entries' positions."""

    name: str
    dtype: np.dtype
    places: np.ndarray
    start: str = ""
    """A further offset, known only at run time."""
    is_scalar: bool = False
    value: np.ndarray | None = None
    """A constant's entries, by position."""

    @property
    def shape(self) -> Shape:
        return self.places.shape

    def __getitem__(self, index: Any) -> "Array":
        return replace(self, places=np.asarray(self.places[index]))

    def _offset(self, index: Index) -> list[str]:
        strides = [stride // self.places.itemsize for stride in self.places.strides][: len(index)]
        terms = zip(index[::-1], self.shape[: len(index)][::-1], strides[::-1])
        found = [i if stride == 1 else f"{stride} * {i}" for i, n, stride in terms if n > 1 and stride]
        return [self.start, *found[::-1]] if self.start else found[::-1]

    def row(self, i: str) -> "Array":
        return replace(self[0], start=" + ".join(self._offset([i])))

    def at(self, index: Index) -> str:
        """An entry. The index is broadcast, as an elementwise operation does it."""
        first, terms = self.places.flat[0], self._offset(index[len(index) - len(self.shape) :])
        if self.value is not None and not terms:
            return literal(self.value[first])
        terms += [str(first)] if first or not terms else []
        return self.name if self.is_scalar else f"{self.name}[{' + '.join(terms).replace('+ -', '- ')}]"


@dataclass(frozen=True)
class Formula:
    """An array that is not stored: its one user computes each entry."""

    shape: Shape
    dtype: np.dtype
    at: Callable[[Index], str]


def array(name: str, like: Any, first: int = 0, **fields: Any) -> Array:
    places = np.arange(first, first + math.prod(like.shape)).reshape(like.shape)
    return Array(name, like.dtype, places, **fields)


def _grouped(expression: str) -> str:
    """In parentheses, if it has an operator outside all others."""
    depth = 0
    for character in expression:
        depth += (character in "([") - (character in ")]")
        if expression[0] == "-" or (depth == 0 and character == " "):
            return f"({expression})"
    return expression


def _wrapped(line: str) -> str:
    whole_indices = re.sub(r"\[.*?\]", lambda index: index[0].replace(" ", "\0"), line)
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(whole_indices, 120, subsequent_indent=indent, **options).replace("\0", " ")


def applied(op: Any, dtype: np.dtype, /, *args: str, **params: Any) -> str:
    """An elementwise operation on operands of this type."""
    if op is ops.CAST:
        new = params["dtype"]
        if dtype.kind == "f" and new.kind in "iu":
            return f"{function('whole', new)}((double){_grouped(args[0])})"
        return (
            f"{_grouped(args[0])} != 0"
            if new.kind == "b" and dtype.kind == "f"
            else f"({c_type(new)}){_grouped(args[0])}"
        )
    if dtype.kind == "f" and op in OPERATORS:
        return f" {OPERATORS[op]} ".join(map(_grouped, args))
    if dtype.kind == "f" and op is ops.NEGATIVE:
        return f"-{_grouped(args[0])}"
    if op is ops.CHECK_INDEX:
        args += (str(-params["size"] if params["wrap"] else 0), str(params["size"]))
    if op in (ops.CHECK, ops.CHECK_INDEX):
        args = ("&state->error", *args)
    if (name := function("pick" if op is ops.WHERE else op.name, dtype)) is None:
        raise Refused(f"it has no code for {op.name} on {dtype}")
    return f"{name}({', '.join(args)})"


def _plus_product(total: str, x: str, y: str, dtype: np.dtype) -> str:
    if total and (madd := function("madd", dtype)):
        return f"{madd}({x}, {y}, {total})"
    term = applied(ops.MULTIPLY, dtype, x, y)
    return applied(ops.ADD, dtype, total, term) if total else term


def _flushed(x: Array) -> Array | Formula:
    flush = function("flush", x.dtype)
    return Formula(x.shape, x.dtype, lambda index: f"{flush}({x.at(index)})") if flush else x


def is_known(node: Node) -> bool:
    """Whether an operation that could be decomposed is better printed whole."""
    if not node.op.elementwise or node.args[-1].dtype.kind not in "biuf":
        return node.op is ops.UPDATE
    return node.op in OPERATORS or function(node.op.name, node.args[-1].dtype) is not None


class Printer:
    """Collects the statements of one function, and the constants and large arrays that they use."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self.fields: list[str] = []
        self._constants: dict[Any, Array] = {}
        self._depth = self._count = 0

    def constants(self, code: str) -> list[str]:
        """The definitions of those that the code reads."""
        found = []
        for x in self._constants.values():
            if f"{x.name}[" in code and x.value is not None:
                numbers = list(map(literal, x.value))
                rows = [", ".join(numbers[i : i + 8]) for i in range(0, len(numbers), 8)]
                head = (
                    f"static const {c_type(x.dtype)} {x.name}[{x.value.size}] ALIGNED = {{ /* {x.shape} */\n"
                )
                found.append(head + textwrap.indent(",\n".join(rows), "    ") + "\n};")
        return found

    def constant(self, value: Any) -> Array:
        value = np.asarray(value)
        key, entries = (value.shape, c_type(value.dtype), value.tobytes()), value.ravel()
        if key[2] == entries[:1].tobytes() * value.size:  # one number, which is written where it is used
            return Array("", value.dtype, np.broadcast_to(0, value.shape), value=entries[:1])
        return self._constants.setdefault(key, array(f"w{len(self._constants)}", value, value=entries))

    def line(self, text: str) -> None:
        self._lines.append("    " * (self._depth + 1) + text)

    def taken(self) -> str:
        """The statements so far, which are then forgotten."""
        code, self._lines = "\n".join(self._lines), []
        reads = Counter(re.findall(r"\bv\d+\b", re.sub(r"(?m)^ *v\d+", "", code)))
        # A variable that nothing reads would draw a warning.
        code = _DECLARATION.sub(lambda m: m[0] if reads[m[1]] > 1 else f"{m[0]} (void){m[1]};", code)
        return "\n".join(map(_wrapped, code.splitlines()))

    @contextmanager
    def loop(self, head: str) -> Iterator[None]:
        self.line(f"for ({head}) {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def each(self, shape: Shape, statement: Callable[[Index], str]) -> None:
        """The statement for every index, in order."""
        if 0 in shape:
            return
        depths = np.cumsum(np.array(shape, int) > 1).tolist()
        index = [("ijklmn"[d - 1] if d < 7 else f"i{d}") if n > 1 else "0" for d, n in zip(depths, shape)]
        heads = [f"for (int {i} = 0; {i} < {n}; {i}++)" for i, n in zip(index, shape) if n > 1]
        for depth, text in enumerate([*heads, statement(index) + ";"]):
            self.line("    " * depth + text)

    def assign(self, target: Array, source: Any, op: Any = None) -> None:
        """``target[...] = source``, or ``op(target, source)``."""

        def statement(index: Index) -> str:
            to, new = target.at(index), source.at(index)
            return f"{to} = {applied(op, target.dtype, to, new) if op else new}"

        self.each(target.shape, statement)

    def variable(self, like: Any, source: Any = None) -> Array:
        self._count += 1
        name, size, kind = f"v{self._count}", math.prod(like.shape), c_type(like.dtype)
        if size * like.dtype.itemsize > MOST_ON_STACK:
            self.fields.append(f"{kind} {name}[{size}];")
            name = f"state->work.{name}"
        else:
            self.line(f"{kind} {name};" if size == 1 else f"{kind} {name}[{max(size, 1)}];")
        x = array(name, like, is_scalar=size == 1)
        if source is not None:
            self.assign(x, source)
        return x

    def zeros(self, like: Any) -> Array:
        return self.variable(like, self.constant(like.dtype.type(0)))

    def stored(self, x: Any) -> Array:
        return x if type(x) is Array else self.variable(x, x)

    def step(
        self, graph: Graph, args: Sequence[Array], carries: Sequence[Array], ys: Sequence[Array]
    ) -> None:
        """Runs a graph whose outputs replace ``carries``, which are among its arguments, and fill ``ys``."""
        # With the ys first, a ring buffer is read before it is written.
        graph = Graph(graph.inputs, [*graph.outputs[len(carries) :], *graph.outputs[: len(carries)]])
        uses = Counter([*graph.outputs, *[arg for node in graph.nodes for arg in node.args]])
        base = {x: x for x in graph.inputs}  # the node whose memory each one shares
        for node in graph.nodes:
            base[node] = base[node.args[0]] if node.op.view else node
        last: dict[Node, Node | None] = {
            base[x]: node for node in graph.nodes if not node.op.view for x in node.args
        }
        last |= dict.fromkeys(base[y] for y in graph.outputs)
        updated = {base[node.args[0]] for node in graph.nodes if node.op is ops.UPDATE}
        own = {x for x, arg in zip(graph.inputs, args) if arg in carries}
        own |= {node for node in graph.nodes if node.op is ops.UPDATE}

        def rule(node: Node, args: list[Any]) -> Any:
            if not node.op.elementwise:
                if node.op is ops.UPDATE:
                    old, table = base[node.args[0]], self.stored(args[0])
                    whole = np.unique(table.places).size == table.places.size == math.prod(old.shape)
                    free = (
                        whole and old in own and last[old] is node and old not in map(base.get, node.args[1:])
                    )
                    args[0] = table if free else self.variable(table, table)
                return self._node(node, args)
            args = [x if math.prod(x.shape) == math.prod(node.shape) else self.stored(x) for x in args]
            dtype, params = args[-1].dtype, node.params
            found = Formula(
                node.shape, node.dtype, lambda i: applied(node.op, dtype, *[x.at(i) for x in args], **params)
            )
            text = found.at(["i"] * len(node.shape))
            can_wait = uses[node] == 1 and updated.isdisjoint(map(base.get, node.args))
            return found if can_wait and len(text) < LONGEST and "&state" not in text else self.stored(found)

        values = graph.values(args, rule)
        results = [values[y] for y in graph.outputs]
        for y, result in zip(ys, results):
            self.assign(y, result)
        names, changes = {x.name for x in carries}, []
        for carry, new in zip(carries, results[len(ys) :]):
            if type(new) is not Array or new.name in names:
                if type(new) is Array and new.name == carry.name and np.array_equal(new.places, carry.places):
                    continue
                new = self.variable(new, new)  # it may read a carry that is written before it
            changes.append((carry, new))
        for carry, new in changes:
            self.assign(carry, _flushed(new))

    def _node(self, node: Node, args: list[Any]) -> Any:
        op, params = node.op, node.params
        if op is CONSTANT:
            return self.constant(node.value)
        if op is ITEM:
            return args[0][params["index"]]
        if op in _COMBINING:
            x = args[0] if op is ops.SUM else self.stored(args[0])
            out = self.zeros(node) if op is ops.SUM else self.variable(node, x[tuple(map(slice, node.shape))])
            self.assign(replace(out, places=np.broadcast_to(out.places, x.shape)), x, _COMBINING[op])
            return out
        if op in (ops.CONCATENATE, ops.PLACE):
            return self._joined(node, args)
        if op is ops.CUMSUM:
            out, before = self.variable(node, args[0]), (slice(None),) * params["axis"]
            self.assign(out[(*before, slice(1, None))], out[(*before, slice(-1))], ops.ADD)
            return out
        args = list(map(self.stored, args))
        if op.view:
            places = np.asarray(op.run(args[0].places, **params))
            if np.may_share_memory(places, args[0].places) or places.size == 1:
                return replace(args[0], places=places)
            return array((copy := self.variable(args[0], args[0])).name, node, is_scalar=copy.is_scalar)
        if op is ops.EINSUM:
            return self._product(node, *args)
        if op in (ops.GATHER, ops.SCATTER, ops.UPDATE):
            return self._look_up(node, args, params["batch"])
        if "loop" in params:
            return self._scan(params["loop"], params["steps"], args)
        raise Refused(f"it has no code for {op.name}")

    def _joined(self, node: Node, parts: list[Any]) -> Array:
        if node.op is ops.PLACE:
            out = self.zeros(node)
            for part, index in zip(parts, node.params["indices"]):
                self.assign(out[as_slices(index)], part, ops.ADD)
            return out
        out, axis, start = self.variable(node), node.params["axis"], 0
        for part in parts:
            self.assign(out[(*[slice(None)] * axis, slice(start, start := start + part.shape[axis]))], part)
        return out

    def _product(self, node: Node, a: Array, b: Array) -> Array:
        """The innermost loop adds a multiple of one row to the result, which compilers vectorise as it is."""
        *names, kept = labels(node.params["spec"])
        sizes = dict(zip("".join(names), a.shape + b.shape))
        inner = sorted(kept, key=lambda c: sizes[c] > 1)[-1:]
        order = [c for c in kept if c not in inner] + [c for c in sizes if c not in kept] + inner

        def spread(x: Array, own: str) -> Array:
            places = x.places.transpose([own.index(c) for c in order if c in own])
            if (
                x.value is not None and not x.start
            ):  # weights are laid out in the order in which they are read
                places = (x := self.constant(x.value[places])).places
            places = np.expand_dims(places, [i for i, c in enumerate(order) if c not in own])
            return replace(x, places=np.broadcast_to(places, [sizes[c] for c in order]))

        def add_terms(parts: list[slice], first: bool) -> None:
            terms = [[x[(*[slice(None)] * axis, part)] for x in whole] for part in parts]

            def statement(index: Index) -> str:
                total = "" if first else terms[0][2].at(index)
                for x, y, _ in terms:
                    total = _plus_product(total, x.at(index), y.at(index), node.dtype)
                return f"{terms[0][2].at(index)} = {total}"

            self.each(terms[0][2].shape, statement)

        # Sums start from their first terms where they can: a call of memset would cost more than these.
        summed = [i for i, c in enumerate(order) if c not in kept and sizes[c] > 1]
        out = self.variable(node) if len(summed) < 2 and a.places.size else self.zeros(node)
        whole = spread(a, names[0]), spread(b, names[1]), spread(out, kept)
        axis, depth = (summed[-1], sizes[order[summed[-1]]]) if summed else (0, 1)
        head = depth % TERMS or TERMS
        add_terms([slice(k, k + 1) for k in range(head)] if summed else [slice(None)], len(summed) < 2)
        if depth > head:
            add_terms([slice(head + k, None, TERMS) for k in range(TERMS)], False)
        return out

    def _look_up(self, node: Node, args: list[Array], batch: int) -> Array:
        ids, k = args[1], len(args[1].shape)
        if node.op is ops.GATHER:
            table, found = args[0], self.variable(node)
        else:
            table, found = (self.zeros(node), args[0]) if node.op is ops.SCATTER else (args[0], args[2])

        def statement(index: Index) -> str:
            entry, new = table.at([*index[:batch], ids.at(index[:k]), *index[k:]]), found.at(index)
            if node.op is ops.SCATTER:
                new = applied(ops.ADD, node.dtype, entry, new)
            return f"{new} = {entry}" if node.op is ops.GATHER else f"{entry} = {new}"

        self.each(found.shape, statement)
        return found if node.op is ops.GATHER else table

    def _scan(self, loop: Loop, steps: int, args: list[Array]) -> list[Array]:
        consts, first, xs = loop.split_inputs(args)
        carries = [self.variable(x, x) for x in first]
        kinds = [Formula(*kind, str) for kind in loop.split_outputs(loop.result_types(steps)).ys]
        ys = list(map(self.zeros if loop.masked else self.variable, kinds))
        t, stop = f"t{self._depth}", str(steps)
        if loop.masked:
            length = applied(ops.CHECK_INDEX, ops.INT, args[-1].at(["0"]), size=steps + 1, wrap=False)
            stop = "(int)" + self.stored(Formula((), ops.INT, lambda index: length)).name
        head = (
            f"int {t} = {stop} - 1; {t} >= 0; {t}--" if loop.reverse else f"int {t} = 0; {t} < {stop}; {t}++"
        )
        with self.loop(head):
            self.step(
                loop.step, [*consts, *carries, *[x.row(t) for x in xs]], carries, [y.row(t) for y in ys]
            )
        return carries + ys

"""A lowered graph with free sizes, written as an ONNX model."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from string import ascii_lowercase
from typing import Any

import numpy as np

from loopgrad.autodiff.scan_op import SCAN
from loopgrad.export.onnx.lowering import FMOD, RECURRENT, SHIFT
from loopgrad.export.onnx.sizes import RANGE, SIZE, Size
from loopgrad.export.program import Refused
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node
from loopgrad.graph.loop import Loop
from loopgrad.graph.numerics import labels
from loopgrad.runtime.extras import require

OPSET, IR_VERSION = 18, 8
_TYPES = tuple(map(np.dtype, (np.float32, np.float64, np.int32, np.int64, np.uint32, np.uint64, bool)))
_SAME = {
    ops.ADD: "Add",
    ops.SUBTRACT: "Sub",
    ops.MULTIPLY: "Mul",
    ops.DIVIDE: "Div",
    ops.NEGATIVE: "Neg",
    ops.POWER: "Pow",
    ops.EXP: "Exp",
    ops.LOG: "Log",
    ops.SQRT: "Sqrt",
    ops.SIN: "Sin",
    ops.COS: "Cos",
    ops.TANH: "Tanh",
    ops.ARCTAN: "Atan",
    ops.ABS: "Abs",
    ops.SIGN: "Sign",
    ops.FLOOR: "Floor",
    ops.MAXIMUM: "Max",
    ops.MINIMUM: "Min",
    ops.WHERE: "Where",
    ops.LESS: "Less",
    ops.LESS_EQUAL: "LessOrEqual",
    ops.EQUAL: "Equal",
}
_LOGIC = {ops.AND: "And", ops.OR: "Or", ops.XOR: "Xor", ops.NOT: "Not"}
_REDUCTIONS = {ops.SUM: "ReduceSum", ops.MAX: "ReduceMax", ops.MIN: "ReduceMin"}
_SIGNED = (*_REDUCTIONS, ops.NEGATIVE, ops.POWER, ops.CUMSUM, ops.EINSUM)


def written(graph: Graph, inputs: Sequence[str], outputs: Sequence[str], metadata: Mapping[str, str]) -> Any:
    """A checked ``onnx.ModelProto`` whose inputs and outputs have these names."""
    writer = _Writer(dict(zip(inputs, graph.inputs)))
    helper = writer.helper
    model = helper.make_model(
        writer.graph(graph, inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="loopgrad",
        producer_version=version("loopgrad"),
    )
    model.graph.initializer.extend(writer.arrays.values())
    helper.set_model_props(model, dict(metadata))
    writer.onnx.checker.check_model(model, full_check=True)
    return model


class _Writer:
    """Arrays and sizes go in the outermost graph, where the body of a Scan can see them."""

    def __init__(self, inputs: dict[str, Node]) -> None:
        self.onnx = require("onnx", "onnx")
        self.helper = self.onnx.helper
        self.arrays: dict[Any, Any] = {}
        self._scopes: list[list[Any]] = []
        self._count = itertools.count()
        self._sizes: dict[Any, str] = {}
        self._axes: dict[Any, tuple[str, int]] = {
            n: (name, i) for name, x in reversed(inputs.items()) for i, n in enumerate(x.shape)
        }

    def graph(self, graph: Graph, inputs: Sequence[str], outputs: Sequence[str], shared: int = 0) -> Any:
        """The first ``shared`` inputs are values of the graph around this one."""
        self._scopes.append([])
        names: dict[Node, Any] = dict(zip(graph.inputs, inputs))
        for node in graph.nodes:
            if node.dtype is not None:
                self._type(node.dtype)
            names[node] = self._node(node, [names[arg] for arg in node.args])
        for y, name in zip(graph.outputs, outputs):
            self._scopes[-1].append(self.helper.make_node("Identity", [names[y]], [name]))
        taken, given = (
            map(self._declared, inputs[shared:], graph.inputs[shared:]),
            map(self._declared, outputs, graph.outputs),
        )
        return self.helper.make_graph(self._scopes.pop(), self._name("graph"), list(taken), list(given))

    def _declared(self, name: str, node: Node) -> Any:
        shape = [n.name if isinstance(n, Size) else int(n) for n in node.shape]
        return self.helper.make_tensor_value_info(name, self._type(node.dtype), shape)

    def _type(self, dtype: np.dtype) -> int:
        if dtype not in _TYPES:
            raise Refused(f"values of type {dtype}; use {', '.join(map(str, _TYPES))}")
        return self.helper.np_dtype_to_tensor_dtype(dtype)

    def _name(self, kind: str) -> str:
        return f"/{kind}_{next(self._count)}"

    def _several(
        self, kind: str, args: Sequence[str], count: int, scope: int = -1, **attributes: Any
    ) -> list[str]:
        results = [self._name(kind) for _ in range(count)]
        self._scopes[scope].append(
            self.helper.make_node(kind, args, results, self._name("node"), **attributes)
        )
        return results

    def _add(self, kind: str, *args: str, **attributes: Any) -> str:
        return self._several(kind, args, 1, **attributes)[0]

    def _array(self, value: Any) -> str:
        value = np.asarray(value)
        key = (value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest())
        if key not in self.arrays:
            self.arrays[key] = self.onnx.numpy_helper.from_array(value, self._name("constant"))
        return self.arrays[key].name

    def _numbers(self, *numbers: Any) -> str:
        """An int64 vector, of which some entries may be worked out from the inputs' shapes."""
        if not any(isinstance(n, Size) for n in numbers):
            return self._array(np.array(numbers, np.int64))
        if numbers not in self._sizes:
            self._sizes[numbers] = (
                self._size(numbers[0])
                if len(numbers) == 1
                else self._add("Concat", *map(self._numbers, numbers), scope=0, axis=0)
            )
        return self._sizes[numbers]

    def _size(self, size: Size) -> str:
        if size.name and size in self._axes:
            name, axis = self._axes[size]
            return self._add("Shape", name, scope=0, start=axis, end=axis + 1)
        if size.name or size.coefficients is None:
            raise Refused("a size that does not follow plainly from the numbers of steps and rows")
        B, T = Size((0, 1, 0, 0)), Size((0, 0, 1, 0))
        total = self._numbers(size.coefficients[0])
        for coefficient, factors in zip(size.coefficients[1:], ([B], [T], [T, B])):
            if coefficient:
                term = self._numbers(coefficient)
                for factor in factors:
                    term = self._add("Mul", term, self._numbers(factor), scope=0)
                total = self._add("Add", total, term, scope=0)
        return total

    def _node(self, node: Node, args: list[Any]) -> Any:
        op, params = node.op, node.params
        if op is CONSTANT:
            return self._array(node.value)
        if op is ITEM:
            return args[0][params["index"]]
        if op in _SIGNED and node.dtype.kind == "u":
            raise Refused(f"it has no operator for {op.name} on {node.dtype}; use int64")
        if op in _SAME:
            return self._add(_SAME[op], *args)
        if op in _LOGIC:
            return self._add("Bitwise" * (node.dtype != bool) + _LOGIC[op], *args)
        if op in _REDUCTIONS:
            return self._add(_REDUCTIONS[op], *args, self._numbers(*params["axes"]))
        if op in (SIZE, RANGE):
            size = self._add("Squeeze", self._numbers(params["size"]))
            return (
                size
                if op is SIZE
                else self._add("Range", self._array(ops.INT.type(0)), size, self._array(ops.INT.type(1)))
            )
        match op:
            case _ if op is FMOD:
                return self._add("Mod", *args, fmod=int(node.dtype.kind == "f"))
            case _ if op is SHIFT:
                return self._add("BitShift", *args, direction="LEFT" if params["left"] else "RIGHT")
            case ops.CAST:
                return self._add("Cast", *args, to=self._type(node.dtype))
            case ops.CUMSUM:
                return self._add("CumSum", *args, self._array(np.int64(params["axis"])))
            case ops.RESHAPE:
                return self._reshape(args[0], node.args[0].shape, params["shape"])
            case ops.BROADCAST:
                return self._add("Expand", *args, self._numbers(*params["shape"]))
            case ops.TRANSPOSE:
                return self._add("Transpose", *args, perm=params["axes"])
            case ops.CONCATENATE:
                return self._add("Concat", *args, axis=params["axis"])
            case ops.SLICE:
                return self._slice(args[0], params["index"])
            case ops.EINSUM:
                return self._product(args, params["spec"])
            case ops.GATHER if params["batch"] == 0:
                return self._add("Gather", *args)
            case ops.GATHER:
                ids = self._add("Unsqueeze", args[1], self._numbers(-1))
                return self._add("GatherND", args[0], ids, batch_dims=params["batch"])
        if op is SCAN:
            return self._scan(args, params["loop"])
        if op is RECURRENT:
            return self._recurrent(args, **params)
        raise Refused(f"it has no operator for {op.name}")

    def _reshape(self, x: str, old: tuple[Any, ...], new: tuple[Any, ...]) -> str:
        """Axes of size 1 come and go without a word about the others, which keeps their sizes known."""
        ones = [[i for i, n in enumerate(shape) if n == 1] for shape in (old, new)]
        if old and [n for n in old if n != 1] == [n for n in new if n != 1]:
            x = self._add("Squeeze", x, self._numbers(*ones[0])) if ones[0] else x
            return self._add("Unsqueeze", x, self._numbers(*ones[1])) if ones[1] else x
        if new.count(Size(None)) == 1:
            return self._add("Reshape", x, self._numbers(*[-1 if n == Size(None) else n for n in new]))
        return self._add("Reshape", x, self._numbers(*new), allowzero=1)

    def _slice(self, x: str, index: Sequence[slice | None]) -> str:
        # A range that runs down through 0 stops at -1, which ONNX would count from the end.
        parts = [
            (r.start, np.iinfo(np.int64).min if r.stop == -1 else r.stop, axis, r.step)
            for axis, r in enumerate(index)
            if r is not None
        ]
        return self._add("Slice", x, *[self._numbers(*numbers) for numbers in zip(*parts)]) if parts else x

    def _product(self, args: list[str], spec: str) -> str:
        a, b, out = labels(spec)
        if len(b) == 2 and a[-1:] == b[0] and out == a[:-1] + b[1]:
            return self._add("MatMul", *args)
        letters = dict(zip(dict.fromkeys(a + b), ascii_lowercase))
        return self._add("Einsum", *args, equation="".join(letters.get(c, c) for c in spec))

    def _scan(self, args: list[str], loop: Loop) -> list[str]:
        consts, init, xs = loop.split_inputs(args)
        inputs = consts + [self._name("step_input") for _ in init + xs]
        body = self.graph(loop.step, inputs, [self._name("step_output") for _ in loop.outputs], len(consts))
        return self._several("Scan", init + xs, len(loop.outputs), body=body, num_scan_inputs=len(xs))

    def _recurrent(self, args: list[str], kind: str, states: int, **attributes: Any) -> list[str]:
        return self._several(kind, [*args[:4], "", *args[4:]], 1 + states, **attributes)

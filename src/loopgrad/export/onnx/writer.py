"""Writes a lowered graph with free sizes as an ONNX model. It is the last stage of an ONNX export.

Most nodes become one ONNX operator. ONNX refers to each value by a name, so the methods here take and return
names. Ours start with a slash, such as ``/Add_7``, to keep clear of those of the user's inputs and outputs.

A *free size* (``Size``) depends on the numbers of steps and rows, so the model computes it at run time.
"""

import hashlib
import itertools
from collections.abc import Hashable, Mapping, Sequence
from importlib.metadata import version
from string import ascii_lowercase
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from loopgrad.autodiff.scan_op import SCAN
from loopgrad.export.onnx.lowering import FMOD, RAW_MAX, RAW_MIN, SHIFT
from loopgrad.export.onnx.recurrent import RECURRENT
from loopgrad.export.onnx.sizes import BATCH, RANGE, SIZE, TIME, UNKNOWN, Size
from loopgrad.export.program import Refused
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node
from loopgrad.graph.loop import Loop
from loopgrad.graph.numerics import labels
from loopgrad.runtime.extras import require

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

OPSET, IR_VERSION = 18, 8
_TYPES = tuple(map(np.dtype, (np.float32, np.float64, np.int32, np.int64, np.uint32, np.uint64, bool)))
_ELEMENTWISE = {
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
_REDUCTIONS = {
    ops.SUM: "ReduceSum",
    ops.MAX: "ReduceMax",  # of integers
    ops.MIN: "ReduceMin",
    RAW_MAX: "ReduceMax",
    RAW_MIN: "ReduceMin",
}
_LACKING_ON_UNSIGNED = (*_REDUCTIONS, ops.NEGATIVE, ops.POWER, ops.CUMSUM, ops.EINSUM)


def make_model(
    graph: Graph,
    input_names: Sequence[str],
    output_names: Sequence[str],
    metadata: Mapping[str, str],
    most_steps: int | None = None,
) -> "ModelProto":
    """The ONNX model of a graph from ``sizes.merge_graphs``. It has passed ONNX's own checker.

    With ``most_steps``, running the model on a longer sequence fails.
    """
    writer = _Writer(dict(zip(input_names, graph.inputs)))
    helper = writer.onnx.helper
    model = helper.make_model(
        writer.write_graph(graph, input_names, output_names, most_steps=most_steps),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="loopgrad",
        producer_version=version("loopgrad"),
    )
    model.graph.initializer.extend(writer.constants.values())
    helper.set_model_props(model, dict(metadata))
    writer.onnx.checker.check_model(model, full_check=True)
    return model


class _Writer:
    """Writes a graph, and the body of each ``Scan`` in it as a graph of its own.

    Constants and computed sizes go in the outermost graph, where every body can see them.
    """

    def __init__(self, inputs: dict[str, Node]) -> None:
        self.onnx = require("onnx", "onnx")
        self.constants: dict[Hashable, TensorProto] = {}
        self._open_graphs: list[list[NodeProto]] = []  # the operators so far, from the outermost graph in
        self._counter = itertools.count()
        self._size_vectors: dict[tuple[int | Size, ...], str] = {}
        # For each size, an input and an axis to read it from at run time. The first such input wins.
        self._axis_with_size: dict[int | Size, tuple[str, int]] = {}
        for name, node in inputs.items():
            for axis, size in enumerate(node.shape):
                self._axis_with_size.setdefault(size, (name, axis))

    def write_graph(
        self,
        graph: Graph,
        input_names: Sequence[str],
        output_names: Sequence[str],
        outer_inputs: int = 0,
        most_steps: int | None = None,
    ) -> "GraphProto":
        """The ONNX graph for ``graph``: the whole model's, or the body of a ``Scan``.

        Its inputs and outputs get the names that are given. The first ``outer_inputs`` of ``input_names`` are
        values of the enclosing graph, such as a loop's consts. A body reads those directly, so they are not
        declared.
        """
        self._open_graphs.append([])
        names: dict[Node, Any] = dict(zip(graph.inputs, input_names))  # a list, for a node of several results
        for node in graph.nodes:
            if node.dtype is not None:
                self._onnx_type(node.dtype)  # for its refusal
            if node.op is ITEM:
                names[node] = names[node.args[0]][node.params["index"]]
            else:
                names[node] = self._write_node(node, [names[arg] for arg in node.args])
        for node, name in zip(graph.outputs, output_names):
            value = names[node] if most_steps is None else self._unless_too_long(names[node], most_steps)
            self._open_graphs[-1].append(self.onnx.helper.make_node("Identity", [value], [name]))
        inputs = list(map(self._declare, input_names[outer_inputs:], graph.inputs[outer_inputs:]))
        outputs = list(map(self._declare, output_names, graph.outputs))
        return self.onnx.helper.make_graph(self._open_graphs.pop(), self._new_name("graph"), inputs, outputs)

    def _unless_too_long(self, x: str, most_steps: int) -> str:
        """``x``, through a look-up that fails if T is over ``most_steps``.

        ONNX cannot raise an error of ours, but a run-time names the node that failed, so the name explains.
        """
        is_too_long = self._emit(
            "Squeeze", self._emit("Greater", self._vector(TIME), self._vector(most_steps))
        )
        index = self._emit("Cast", is_too_long, to=self._onnx_type(ops.INT))
        result = self._emit("Gather", self._emit("Unsqueeze", x, self._vector(0)), index)
        self._open_graphs[-1][-1].name += (
            f": its Python loop was checked for up to {most_steps} steps; "
            "export it with a longer example, or write the loop with lg.scan"
        )
        return result

    def _declare(self, name: str, node: Node) -> "ValueInfoProto":
        """The type and shape of a graph's input or output."""
        shape = [n.name if isinstance(n, Size) else int(n) for n in node.shape]
        return self.onnx.helper.make_tensor_value_info(name, self._onnx_type(node.dtype), shape)

    def _onnx_type(self, dtype: np.dtype) -> int:
        """ONNX's code for a dtype. Those that run-times have few operators for are refused."""
        if dtype not in _TYPES:
            raise Refused(f"values of type {dtype}; use {', '.join(map(str, _TYPES))}")
        return self.onnx.helper.np_dtype_to_tensor_dtype(dtype)

    # Operators, constants and sizes

    def _new_name(self, kind: str) -> str:
        """A name such as ``/Add_7``, which no other value, node or graph of the model has."""
        return f"/{kind}_{next(self._counter)}"

    def _emit_many(
        self, operator: str, args: Sequence[str], result_count: int, outermost: bool, **attributes: object
    ) -> list[str]:
        """Adds an operator to the graph being written, or to the outermost, and gives its results' names."""
        results = [self._new_name(operator) for _ in range(result_count)]
        node = self.onnx.helper.make_node(operator, args, results, self._new_name("node"), **attributes)
        self._open_graphs[0 if outermost else -1].append(node)
        return results

    def _emit(self, operator: str, *args: str, outermost: bool = False, **attributes: object) -> str:
        """Adds an ONNX operator that reads the values named ``args``, and gives its one result's name.

        With ``outermost`` it goes in the model's own graph, where every loop body can see it.
        """
        return self._emit_many(operator, args, 1, outermost, **attributes)[0]

    def _constant(self, value: ArrayLike) -> str:
        """The name of a stored array. Equal arrays are stored once."""
        array = np.asarray(value)
        key = (array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest())
        if key not in self.constants:
            self.constants[key] = self.onnx.numpy_helper.from_array(array, self._new_name("constant"))
        return self.constants[key].name

    def _vector(self, *entries: int | Size) -> str:
        """An int64 vector, such as a shape. Entries that are free sizes are computed at run time."""
        if not any(isinstance(n, Size) for n in entries):
            return self._constant(np.array(entries, np.int64))
        if entries not in self._size_vectors:
            if len(entries) == 1 and isinstance(entries[0], Size):
                vector = self._compute_size(entries[0])
            else:
                vector = self._emit("Concat", *map(self._vector, entries), outermost=True, axis=0)
            self._size_vectors[entries] = vector
        return self._size_vectors[entries]

    def _compute_size(self, size: Size) -> str:
        """A free size as a vector of one entry, from the shapes of the model's inputs."""
        if size in (TIME, BATCH) and size in self._axis_with_size:
            name, axis = self._axis_with_size[size]
            return self._emit("Shape", name, outermost=True, start=axis, end=axis + 1)
        if size in (TIME, BATCH) or size.coefficients is None:
            raise Refused("a size that does not follow plainly from the numbers of steps and rows")
        fixed, per_row, per_step, per_both = size.coefficients
        total = self._vector(fixed)
        for coefficient, factors in ((per_row, [BATCH]), (per_step, [TIME]), (per_both, [TIME, BATCH])):
            if coefficient:
                term = self._vector(coefficient)
                for factor in factors:
                    term = self._emit("Mul", term, self._vector(factor), outermost=True)
                total = self._emit("Add", total, term, outermost=True)
        return total

    # Our operations

    def _write_node(self, node: Node, args: list[str]) -> str | list[str]:
        """Emits the operators for one node, and gives the name of its result, or those of its results."""
        op, params = node.op, node.params
        if op is CONSTANT:
            return self._constant(node.value)
        if op in _LACKING_ON_UNSIGNED and node.dtype.kind == "u":
            raise Refused(f"it has no operator for {op.name} on {node.dtype}; use int64")
        if op in _ELEMENTWISE:
            return self._emit(_ELEMENTWISE[op], *args)
        if op in _LOGIC:
            return self._emit(_LOGIC[op] if node.dtype == bool else f"Bitwise{_LOGIC[op]}", *args)
        if op in _REDUCTIONS:
            return self._emit(_REDUCTIONS[op], *args, self._vector(*params["axes"]))
        if op is SIZE:
            return self._emit("Squeeze", self._vector(params["size"]))
        if op is RANGE:
            stop = self._emit("Squeeze", self._vector(params["size"]))
            return self._emit("Range", self._constant(np.int64(0)), stop, self._constant(np.int64(1)))
        if op is FMOD:
            return self._emit("Mod", *args, fmod=int(node.dtype.kind == "f"))
        if op is SHIFT:
            return self._emit("BitShift", *args, direction="LEFT" if params["left"] else "RIGHT")
        if op is SCAN:
            steps = params["steps"]
            may_be_empty = isinstance(steps, Size) and steps.coefficients and steps.coefficients.fixed < 0
            if may_be_empty:
                return self._scan_of_any_length(args, params["loop"], steps)
            return self._scan(args, params["loop"])
        if op is RECURRENT:
            return self._recurrent(args, **params)
        match op:
            case ops.CAST:
                return self._emit("Cast", *args, to=self._onnx_type(node.dtype))
            case ops.CUMSUM:
                return self._emit("CumSum", *args, self._constant(np.int64(params["axis"])))
            case ops.RESHAPE:
                return self._reshape(args[0], node.args[0].shape, params["shape"])
            case ops.BROADCAST:
                return self._emit("Expand", *args, self._vector(*params["shape"]))
            case ops.TRANSPOSE:
                return self._emit("Transpose", *args, perm=params["axes"])
            case ops.CONCATENATE:
                return self._emit("Concat", *args, axis=params["axis"])
            case ops.SLICE:
                return self._slice(args[0], params["index"])
            case ops.EINSUM:
                return self._product(args, params["spec"])
            case ops.GATHER if params["batch"] == 0:
                return self._emit("Gather", *args)
            case ops.GATHER:
                ids = self._emit("Unsqueeze", args[1], self._vector(-1))
                return self._emit("GatherND", args[0], ids, batch_dims=params["batch"])
        raise Refused(f"it has no operator for {op.name}")

    def _reshape(self, x: str, old: Sequence[int | Size], new: Sequence[int | Size]) -> str:
        """A reshape from the shape ``old`` to the shape ``new``."""
        if old and [n for n in old if n != 1] == [n for n in new if n != 1]:
            # Only axes of size 1 come and go. Saying just that lets a run-time keep track of the others.
            for operator, shape in (("Squeeze", old), ("Unsqueeze", new)):
                if axes := [axis for axis, n in enumerate(shape) if n == 1]:
                    x = self._emit(operator, x, self._vector(*axes))
            return x
        if new.count(UNKNOWN) == 1:  # the run-time can work that one out
            return self._emit("Reshape", x, self._vector(*[-1 if n == UNKNOWN else n for n in new]))
        return self._emit("Reshape", x, self._vector(*new), allowzero=1)

    def _slice(self, x: str, index: Sequence[slice | None]) -> str:
        """``x[index]``, where None stands for a whole axis, and a slice has the meaning of a ``range``."""
        parts = {axis: part for axis, part in enumerate(index) if part is not None}
        if not parts:
            return x
        starts = [part.start for part in parts.values()]
        # A range that runs down through 0 stops at -1, which ONNX would count from the end.
        stops = [np.iinfo(np.int64).min if part.stop == -1 else part.stop for part in parts.values()]
        steps = [part.step for part in parts.values()]
        return self._emit("Slice", x, *[self._vector(*row) for row in (starts, stops, list(parts), steps)])

    def _product(self, args: list[str], spec: str) -> str:
        """An einsum of two arrays. A product with a matrix is written as ``MatMul``, which runs faster."""
        left, right, out = labels(spec)
        if len(right) == 2 and left[-1:] == right[0] and out == left[:-1] + right[1]:
            return self._emit("MatMul", *args)
        lower_case = dict(zip(dict.fromkeys(left + right), ascii_lowercase))
        return self._emit("Einsum", *args, equation="".join(lower_case.get(c, c) for c in spec))

    def _scan(self, args: list[str], loop: Loop) -> list[str]:
        """A loop in the form that ``plain_scan`` gives. Its body reads the consts from the outer graph."""
        consts, init, xs = loop.split_inputs(args)
        input_names = consts + [self._new_name("step_input") for _ in init + xs]
        output_names = [self._new_name("step_output") for _ in loop.outputs]
        body = self.write_graph(loop.step, input_names, output_names, outer_inputs=len(consts))
        return self._emit_many(
            "Scan", init + xs, len(loop.outputs), outermost=False, body=body, num_scan_inputs=len(xs)
        )

    def _scan_of_any_length(self, args: list[str], loop: Loop, steps: Size) -> list[str]:
        """A loop that may have no steps, as one of T - 1 has at T = 1. Run-times fail on such a ``Scan``.

        So it is then given one step of zeros, whose results are dropped.
        """
        consts, init, xs = loop.split_inputs(args)
        zero, count = self._vector(0), self._vector(steps)
        is_empty = self._emit("LessOrEqual", count, zero)
        added = self._emit("Cast", is_empty, to=self._onnx_type(ops.INT))
        padded = []
        for x, port in zip(xs, loop.xs):
            shape = self._emit("Concat", added, self._vector(*port.node.shape), axis=0)
            zeros = self._emit("Expand", self._constant(port.node.dtype.type(0)), shape)
            padded.append(self._emit("Concat", x, zeros, axis=0))
        finals, ys, _ = loop.split_outputs(self._scan(consts + init + padded, loop))
        which = self._emit("Squeeze", added)
        for i, pair in enumerate(zip(finals, init)):  # Gather takes any type, which Where does not
            both = self._emit("Concat", *[self._emit("Unsqueeze", x, zero) for x in pair], axis=0)
            finals[i] = self._emit("Gather", both, which)
        return finals + [self._emit("Slice", y, zero, count, zero) for y in ys]

    def _recurrent(self, args: list[str], kind: str, states: int, **attributes: object) -> list[str]:
        """ONNX's RNN, GRU or LSTM. The empty name leaves out its optional ``sequence_lens``."""
        xs, w, r, b, *initial_states = args
        return self._emit_many(kind, [xs, w, r, b, "", *initial_states], 1 + states, False, **attributes)

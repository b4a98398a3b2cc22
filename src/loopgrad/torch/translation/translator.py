"""Replays the events of a recording on traced values, which leaves their graph in a trace."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from loopgrad.autodiff.custom import CUSTOM, CustomRule
from loopgrad.graph.core import Graph, Node, Value, describe
from loopgrad.graph.numpy_api.operands import broadcast, cast
from loopgrad.graph.trace import MOST_COMPARED, Trace
from loopgrad.graph.tracer import Tracer
from loopgrad.torch.recording.events import (
    Call,
    Constant,
    CustomGradient,
    Event,
    NotCompiled,
    Operator,
    Read,
    Variable,
)
from loopgrad.torch.translation.complex_numbers import TAKE_COMPLEX
from loopgrad.torch.translation.convolution import with_repeats_marked
from loopgrad.torch.translation.draws import RANDOM, Random
from loopgrad.torch.translation.gradients import custom_rule
from loopgrad.torch.translation.indexing import fills_alike
from loopgrad.torch.translation.memory import Tensors, View, allocate, before_detaching, derive, is_detached
from loopgrad.torch.translation.rules import RULES, name_of, reshape, stopped, without_writes
from loopgrad.torch.translation.selections import without_selections
from loopgrad.torch.translation.views import VIEWS

Annotate = Callable[[list[Node], list[Node | None], Any], None]
"""``annotate(nodes, results, note)`` hears of a call's new nodes, its results' nodes, and its note."""

_SAVE_NOTHING = {
    *("add.Tensor", "add.Scalar", "sub.Tensor", "sub.Scalar", "rsub.Scalar", "neg", "sum", "sum.dim_IntList"),
    *("clone", "_to_copy", "copy", "fill.Scalar", "zero", "cat", "stack"),
    *("fill.Tensor", "index.Tensor", "index_put", "where.self", "masked_fill.Scalar"),
}
"""Operators whose derivatives need none of their arguments or results, other than masks and indices."""
_READ_NO_ENTRIES = {"copy", "fill.Scalar", "fill.Tensor", "zero"}
"""Operators that use only the shape and dtype of their first argument, as ``x_like`` and ``new_x`` do."""
_FILL_IN_PART = {"index_put", "index_copy", "scatter.src", "masked_fill.Scalar", "where.self"}
"""Operators by which a tensor from ``torch.empty`` may be filled, though they read its other entries."""
_UNDECLARED_WRITES = {"native_batch_norm": (3, 4)}
"""The arguments that an operator changes though its schema does not say so. Its rule gives their new values
after its results, or None."""


def _has_complex(args: Sequence[Any]) -> bool:
    for x in args:
        if type(x) is complex or (type(x) is Variable and x.dtype.kind == "c"):
            return True
        if type(x) is list and _has_complex(x):
            return True
    return False


class Translator:
    """Keeps the view behind each variable, and makes the nodes of each event.

    Attributes:
        reads: Each value that Python read and that may differ on another call, with its event.
        origins: For a variable that shares another's memory: the event that made it so.
    """

    def __init__(self, trace: Trace, has_gradients: bool = True, annotate: Annotate | None = None) -> None:
        self.trace, self.has_gradients, self.annotate = trace, has_gradients, annotate
        self.tensors = Tensors(trace)
        self.views: dict[Variable, View] = {}
        self.reads: list[tuple[Value, Read]] = []
        self.origins: dict[Variable, Call | CustomGradient] = {}
        self.draws: Iterator[Value] = iter(())
        self._handlers: dict[int, Callable[[Call], None]] = {}
        self._custom_rules: dict[tuple[str, Graph], CustomRule] = {}

    def view(self, variable: Variable) -> View:
        if variable not in self.views:
            raise NotCompiled("it uses a by-product of an operator, which loopgrad does not compute")
        return self.views[variable]

    def read(self, variable: Variable, for_no_grad: bool = False) -> Value:
        """A variable's present entries. With ``for_no_grad`` their history does not matter."""
        if 0 in variable.shape:
            return np.zeros(variable.shape, variable.dtype)
        view = self.view(variable)
        if view.array.memory.is_empty:  # compiled code outside the dispatcher may have filled it
            raise NotCompiled("it uses the entries of torch.empty, which no operator has filled")
        return self.tensors.read(before_detaching(view) if for_no_grad else view)

    def define(self, variable: Variable, value: Value) -> None:
        """Give a variable memory of its own, with these entries."""
        if type(value) is not Tracer and value.size > MOST_COMPARED:
            value = Tracer(self.trace, self.trace.node(value))  # or each use would make another constant
        self.views[variable] = allocate(value)

    def fix(self, read: Read) -> np.ndarray:
        """The value that was read, which the graph must now check."""
        if type(value := self.read(read.variable)) is Tracer:
            self.reads.append((value, read))
        return read.value

    def run(self, events: list[Event], wanted: Collection[Variable]) -> None:
        """Translate events, or raise ``NotCompiled`` with the line of the first that cannot be.

        ``wanted`` are the variables that will be read afterwards.
        """
        for event in with_repeats_marked(without_selections(events, wanted)):
            try:
                if type(event) is Call:
                    self._call(event)
                elif type(event) is Constant:
                    self.define(event.variable, event.value[()])
                elif type(event) is Read:
                    self.fix(event)
                elif type(event) is CustomGradient:
                    self._custom_gradient(event)
            except NotCompiled as refusal:
                raise NotCompiled(refusal.cause, refusal.line or event.line) from None
            except Exception as error:  # PyTorch has run this call, so the fault is not the user's
                what = name_of(event.operator) if type(event) is Call else "this step"
                cause = f"loopgrad has no translation of {what} with these arguments"
                raise NotCompiled(cause, event.line) from error

    def _call(self, call: Call) -> None:
        handler = self._handlers.get(id(call.operator))
        if handler is None:
            handler = self._handlers[id(call.operator)] = self._find_handler(call.operator)
        count = len(self.trace.nodes)
        handler(call)
        if self.annotate is not None and call.note is not None:
            results = [
                self.tensors.read(self.views[y]) if y in self.views else None for y in call.results if y
            ]
            nodes = [y.node if type(y) is Tracer else None for y in results]
            self.annotate(self.trace.nodes[count:], nodes, call.note)

    def _find_handler(self, operator: Operator) -> Callable[[Call], None]:
        writes = operator._schema.is_mutable
        if name_of(operator) in RANDOM:
            return partial(self._draw, RANDOM[name_of(operator)], writes)
        name = name_of(without_writes(operator))
        if name == "detach":
            return self._detach
        if name in VIEWS:
            return partial(self._view, VIEWS[name])
        if name in RULES:
            outs = [x.name for x in operator._schema.arguments if x.is_out]
            ignores_first = name in _READ_NO_ENTRIES or name.startswith("new_") or name.endswith("_like")
            return partial(self._compute, name, writes, outs, ignores_first)
        if operator.namespace == "profiler":
            return lambda call: None
        raise NotCompiled(f"loopgrad has no translation of the operator {name_of(operator)}")

    # Views

    def _detach(self, call: Call) -> None:
        source, result = call.args[0], call.results[0]
        assert result is not None
        if not self._is_by_product(source):
            self.views[result] = derive(self.view(source), result.shape, None, result.is_data)
            self.origins[result] = call

    def _is_by_product(self, variable: Variable) -> bool:
        """Whether a rule has left this result out. Autograd detaches such results, in order to save them."""
        return variable not in self.views

    def _view(self, rule: Callable[..., list[View]], call: Call) -> None:
        source, *others = call.args
        if self._is_by_product(source):  # such as the indices that max_pool1d squeezes and then drops
            return
        results = [y for y in call.results if y is not None]
        is_cut_off = self.has_gradients and not call.grad_enabled
        if 0 in source.shape:
            views = [allocate(np.zeros(y.shape, y.dtype)) for y in results]
        else:
            others = [self.read(x) if type(x) is Variable else x for x in others]
            # One cut at the end is enough. Another would be a node that only a loop's first step makes.
            start = before_detaching(self.view(source)) if is_cut_off else self.view(source)
            views = rule(start, [y.shape for y in results], *others, **call.kwargs)
        for result, view in zip(results, views, strict=True):
            if 0 in result.shape:
                self.define(result, np.zeros(result.shape, result.dtype))
                continue
            if view.shape != result.shape:
                raise ValueError(f"the rule gave the shape {view.shape}, and PyTorch {result.shape}")
            if is_cut_off:
                view = derive(view, result.shape, None, self.view(source).array.is_data)
            self.views[result] = view
            self.origins[result] = call

    # Operators that compute

    def _values(self, args: Sequence[Any], call: Call, is_saved: bool = False) -> list[Any]:
        """The arguments of a rule: entries in place of variables, in lists too."""
        values = []
        for x in args:
            if type(x) is Variable:
                value = self.read(x, for_no_grad=not call.grad_enabled)
                if is_saved or (call.is_differentiated and x.dtype.kind not in "fc"):
                    self.view(x).array.memory.is_saved = True
                values.append(value)
            elif type(x) is Read:
                values.append(self._mask(x, call))
            else:
                values.append(self._values(x, call, is_saved) if type(x) is list else x)
        return values

    def _mask(self, read: Read, call: Call) -> Value:
        """A mask that indexes. Its entries are fixed, unless it only says where one value goes."""
        self.view(read.variable).array.memory.is_saved |= call.is_differentiated
        is_write = len(call.args) > 2
        if is_write and fills_alike(call.args[0], call.args[1], call.args[2], read.variable):
            return self.read(read.variable)
        return self.fix(read).astype(bool)

    def _compute(self, name: str, writes: bool, outs: list[str], ignores_first: bool, call: Call) -> None:
        """Apply the rule ``name``, and store its results.

        Args:
            name: That of the operator's twin that writes nothing.
            writes: Whether the operator itself writes its results into its arguments.
            outs: The keywords of its ``out=`` arguments.
            ignores_first: Whether the rule gets the first argument's variable, and not its entries.
            call: The call.
        """
        is_scaling = name in ("mul.Tensor", "div.Tensor") and type(call.args[1]) is not Variable
        is_saved = call.is_differentiated and name not in _SAVE_NOTHING and not is_scaling
        out = call.results[0] if call.results else None
        if name in _FILL_IN_PART:
            self.view(call.args[-1 if name == "where.self" else 0]).array.memory.is_empty = False
        if ignores_first:
            args = [call.args[0], *self._values(call.args[1:], call)]
        else:
            args = self._values(call.args, call, is_saved)
        kwargs = {key: x for key, x in call.kwargs.items() if key not in outs}
        if kwargs:
            kwargs = dict(zip(kwargs, self._values(list(kwargs.values()), call, is_saved)))
        if name not in TAKE_COMPLEX and _has_complex([*call.args, *call.results]):
            raise NotCompiled(f"loopgrad has no translation of {name} for complex numbers")
        is_empty = out is not None and len(call.results) == 1 and 0 in out.shape
        found = None if is_empty else RULES[name](out, *args, **kwargs)
        values = found if type(found) is list else [found]
        for result, value in zip(call.results, values):
            if result is not None:
                self._store(result, value, call, writes)
                if result in self.views:
                    memory = self.views[result].array.memory
                    memory.is_saved |= is_saved
                    memory.is_empty = "empty" in name
        for position, value in zip(_UNDECLARED_WRITES.get(name, ()), values[len(call.results) :]):
            if value is not None:
                self.tensors.write(self.view(call.args[position]), value, is_seen_by_autograd=False)

    def _store(self, result: Variable, value: Value | None, call: Call, writes: bool) -> None:
        """Make ``value`` a new result, or the new entries of a tensor that the call writes to.

        Under ``no_grad`` it is stopped even if it has no history, since in a loop's later steps its
        counterparts may have one.
        """
        if self.has_gradients and not call.grad_enabled:
            value = stopped(value)
        if 0 in result.shape:
            self.define(result, np.zeros(result.shape, result.dtype))
        elif value is None:
            pass
        elif writes:
            self._write(result, broadcast(self._traced(cast(value, result.dtype)), result.shape), call)
        else:
            if value.shape != result.shape or value.dtype != result.dtype:
                raise ValueError(f"the rule gave {describe(value)}, and PyTorch {describe(result)}")
            self.define(result, self._traced(value))

    def _traced(self, value: Value) -> Value:
        """``torch.zeros`` and its kin as nodes, and so too matrices such as ``torch.eye``.

        As plain arrays, NumPy would work out the first step of a loop on them, and it would differ from the
        later steps.
        """
        if type(value) is not np.ndarray or value.size < 2:
            return value
        if not any(value.strides) or (value.ndim > 1 and value.dtype.kind in "fc"):
            return Tracer(self.trace, self.trace.node(value))
        return value

    def _write(self, variable: Variable, value: Value, call: Call) -> None:
        view = self.view(variable)
        memory = view.array.memory
        # In both cases PyTorch's backward pass would use the new entries, without an error.
        if memory.is_read_by_backward:
            raise NotCompiled("it changes a tensor that the backward of an autograd.Function reads")
        if view.array.is_data and memory.is_saved:
            raise NotCompiled("it changes, through .data, a tensor that the backward pass may need")
        memory.has_new_version |= not view.array.is_data
        memory.has_new_history |= call.is_differentiated and not is_detached(view)
        self.tensors.write(view, value, call.grad_enabled or not self.has_gradients)

    def _draw(self, random: Random, writes: bool, call: Call) -> None:
        out, value = call.results[0], next(self.draws)
        assert out is not None
        if out.dtype.kind == "c":
            raise NotCompiled("it draws complex random numbers")
        if random.finish is not None and 0 not in out.shape:
            args = self._values(call.args[1:] if writes else call.args, call)
            value = reshape(cast(random.finish(value, *args), out.dtype), out.shape)
        self._store(out, value, call, writes)

    # Custom derivatives

    def _custom_gradient(self, event: CustomGradient) -> None:
        values = [stopped(self.read(y)) for y in event.values]
        for result, source in zip(event.results, event.values):
            self.views[result] = derive(self.view(source), result.shape, None)
            self.origins[result] = event
        with Trace(fixed=True, keeps_loops=True) as trace:
            inner = _BackwardTranslator(trace, self, event)
            backward = inner.translate()
        key = event.name, backward
        if key not in self._custom_rules:
            self._custom_rules[key] = custom_rule(event.name, backward, len(values))
        inputs = [self.read(x) for x, g in zip(event.inputs, event.gradients) if g is not None]
        outputs = self.trace.apply(
            CUSTOM, (*values, *inner.residuals, *inputs), {"rule": self._custom_rules[key]}
        )
        for result, value in zip(event.results, outputs):
            array = self.views[result].array
            array.contents, array.writes = value, array.memory.writes


class _BackwardTranslator(Translator):
    """Translates the backward of an ``autograd.Function`` into a graph of its own.

    Attributes:
        residuals: The outer values that the backward reads, other than the function's results.
    """

    def __init__(self, trace: Trace, outer: Translator, event: CustomGradient) -> None:
        super().__init__(trace)
        self.outer, self.event = outer, event
        self.residuals: list[Value] = []
        self._inputs: dict[Variable, Node] = {}

    def _add_input(self, variable: Variable) -> None:
        value = self.trace.input(variable.shape, variable.dtype)
        self._inputs[variable] = value.node
        self.tensors.sources.add(value.node)
        self.define(variable, value)

    def fix(self, read: Read) -> np.ndarray:
        if read.variable in self.outer.views:
            return self.outer.fix(read)
        if type(self.read(read.variable)) is Tracer:
            raise NotCompiled("a shape in the backward of an autograd.Function depends on a tensor's entries")
        return read.value

    def _is_by_product(self, variable: Variable) -> bool:
        return variable.in_backward and variable not in self.views

    def view(self, variable: Variable) -> View:
        if variable not in self.views and not variable.in_backward:
            self.outer.view(variable).array.memory.is_read_by_backward = True
            if variable not in self.event.results:
                self.residuals.append(self.outer.read(variable))
            self._add_input(variable)
        return super().view(variable)

    def translate(self) -> Graph:
        """The graph from the function's results, the residuals and the cotangents to the gradients."""
        event = self.event
        for cotangent in event.cotangents:
            self._add_input(cotangent)
        self.run(event.backward, [g for g in event.gradients if g is not None])
        gradients = [self.read(g) for g in event.gradients if g is not None]
        for result in event.results:
            if result not in self._inputs:
                self._add_input(result)
        residuals = [x for x in self._inputs if x not in event.results and x not in event.cotangents]
        inputs = [self._inputs[x] for x in (*event.results, *residuals, *event.cotangents)]
        return Graph(inputs, [self.trace.node(g) for g in gradients])

"""The graph checker refuses each kind of malformed graph, and stands before all machine code."""

import dataclasses
import inspect

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import compiler
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.compiler import executable
from loopgrad.compiler.codegen import elementwise
from loopgrad.compiler.lowering import lower_step
from loopgrad.compiler.passes.compilable import COMPILED_OPS
from loopgrad.compiler.passes.expand import expand
from loopgrad.compiler.passes.step_program import KERNEL
from loopgrad.graph import check, ops
from loopgrad.graph.check import InvalidGraph, check_graph
from loopgrad.graph.core import (
    CONSTANT,
    INPUT,
    ITEM,
    Graph,
    Node,
    ancestors,
    evaluate,
    make_node,
    placeholder,
)
from loopgrad.graph.loop import Loop
from loopgrad.graph.rewrite import rewrite

F32, F64, C128 = map(np.dtype, ("f4", "f8", "c16"))
# The fault that this checker was written for: a shape rule that looks at only one of its operands.
COMPLEX_SHAPED_AS_ITS_REAL_PART = dataclasses.replace(ops.COMPLEX, infer=lambda re, im: (re.shape, C128))


def x(*shape, dtype=F64):
    return placeholder(shape, np.dtype(dtype))


def ids(*shape):
    return x(*shape, dtype=np.int64)


def graph_of(*outputs):
    return Graph([node for node in ancestors(outputs) if node.op is INPUT], outputs)


def running_sum(masked=False, term=lambda row: row):
    h, row = x(4, 3), x(4, 3)
    return Loop.of(carries=[(h, make_node(ops.ADD, h, term(row)))], xs=[row], masked=masked)


def scan(*operands, loop=None, index=0, shape=(4, 3)):
    call = Node(SCAN, operands, {"loop": loop or running_sum(), "steps": 5}, (), None)
    return Node(ITEM, (call,), {"index": index}, shape, F64)


def retyped(node, shape=None, dtype=None):
    return Node(node.op, node.args, node.params, shape or node.shape, dtype or node.dtype, node.value)


def wrong_term(row):
    return retyped(make_node(ops.EXP, make_node(ops.SUM, row, axes=(0,))), (4, 3))


# Each fault: what the message says, a right node, and the same with one thing wrong.
FAULTS = [
    ("broadcast to the shape", make_node(ops.ADD, x(3), x(1)), retyped(make_node(ops.ADD, x(3), x(1)), (4,))),
    ("should be float64", make_node(ops.EXP, x(3)), retyped(make_node(ops.EXP, x(3)), dtype=F32)),
    ("cannot be broadcast", make_node(ops.ADD, x(3), x(3)), Node(ops.ADD, (x(3), x(2)), {}, (3,), F64)),
    ("differ in dtype", make_node(ops.ADD, x(3), x(3)), make_node(ops.ADD, x(3, dtype=F32), x(3))),
    ("not boolean", make_node(ops.WHERE, x(3, dtype=bool), x(3), x()), make_node(ops.WHERE, x(3), x(3), x())),
    (
        r"broadcast to the shape \(3,\)",
        make_node(COMPLEX_SHAPED_AS_ITS_REAL_PART, x(3), x(3)),
        make_node(COMPLEX_SHAPED_AS_ITS_REAL_PART, x(), x(3)),
    ),
    (
        "should be",
        make_node(ops.SUM, x(2, 3), axes=(0,)),
        retyped(make_node(ops.SUM, x(2, 3), axes=(0,)), (3,)),
    ),
    ("out of range", make_node(ops.MAX, x(2, 3), axes=(1,)), make_node(ops.MAX, x(2, 3), axes=(2,))),
    ("out of range", make_node(ops.CUMSUM, x(3), axis=0), make_node(ops.CUMSUM, x(3), axis=-1)),
    (
        "number of entries",
        make_node(ops.RESHAPE, x(6), shape=(2, 3)),
        make_node(ops.RESHAPE, x(6), shape=(2, 4)),
    ),
    ("negative", make_node(ops.RESHAPE, x(6), shape=(2, 3)), make_node(ops.RESHAPE, x(6), shape=(-2, -3))),
    (
        "not broadcast",
        make_node(ops.BROADCAST, x(3), shape=(2, 3)),
        make_node(ops.BROADCAST, x(2, 3), shape=(3,)),
    ),
    (
        "permutation",
        make_node(ops.TRANSPOSE, x(2, 3), axes=(1, 0)),
        make_node(ops.TRANSPOSE, x(2, 3), axes=(1, 1)),
    ),
    (
        "bounds",
        make_node(ops.SLICE, x(3), index=(range(1, 3),)),
        make_node(ops.SLICE, x(3), index=(range(1, 4),)),
    ),
    (
        "bounds",
        make_node(ops.SLICE, x(3), index=(range(2, -1, -1),)),
        make_node(ops.SLICE, x(3), index=(range(2, -2, -1),)),
    ),
    ("each axis", make_node(ops.SLICE, x(3), index=(None,)), make_node(ops.SLICE, x(3, 2), index=(None,))),
    (
        "operand 0",
        make_node(ops.PLACE, x(2), shape=(5,), indices=((range(2),),)),
        make_node(ops.PLACE, x(3), shape=(5,), indices=((range(2),),)),
    ),
    (
        "another axis",
        make_node(ops.CONCATENATE, x(2, 3), x(1, 3), axis=0),
        make_node(ops.CONCATENATE, x(2, 3), x(1, 4), axis=0),
    ),
    (
        "two sizes",
        make_node(ops.EINSUM, x(2, 3), x(3), spec="ij,j->i"),
        make_node(ops.EINSUM, x(2, 3), x(4), spec="ij,j->i"),
    ),
    (
        "only one",
        make_node(ops.EINSUM, x(2), x(3), spec="i,j->ij"),
        make_node(ops.EINSUM, x(2), x(3), spec="i,j->i"),
    ),
    (
        "repeats",
        make_node(ops.EINSUM, x(2), x(2), spec="i,i->"),
        make_node(ops.EINSUM, x(2, 2), x(2), spec="ii,i->"),
    ),
    (
        "ranks",
        make_node(ops.EINSUM, x(2), x(2), spec="i,i->"),
        make_node(ops.EINSUM, x(2), x(2, 2), spec="i,i->"),
    ),
    (
        "int64",
        make_node(ops.GATHER, x(5), ids(2), batch=0),
        make_node(ops.GATHER, x(5), x(2, dtype="i4"), batch=0),
    ),
    (
        "batch axes",
        make_node(ops.GATHER, x(2, 5), ids(2), batch=1),
        make_node(ops.GATHER, x(2, 5), ids(3), batch=1),
    ),
    (
        "operand 0",
        make_node(ops.SCATTER, x(2, 3), ids(2), batch=0, shape=(5, 3)),
        make_node(ops.SCATTER, x(2, 4), ids(2), batch=0, shape=(5, 3)),
    ),
    (
        "operand 2",
        make_node(ops.UPDATE, x(5, 3), ids(), x(3), batch=0),
        make_node(ops.UPDATE, x(5, 3), ids(), x(2), batch=0),
    ),
    (
        "should be",
        Node(CONSTANT, (), {}, (2,), F64, np.zeros(2)),
        Node(CONSTANT, (), {}, (3,), F64, np.zeros(2)),
    ),
    (r"operand 1 should be float64\[5, 4, 3\]", scan(x(4, 3), x(5, 4, 3)), scan(x(4, 3), x(4, 4, 3))),
    ("takes 2 operands", scan(x(4, 3), x(5, 4, 3)), scan(x(4, 3))),
    ("no such result", scan(x(4, 3), x(5, 4, 3)), scan(x(4, 3), x(5, 4, 3), index=1)),
    ("result should be", scan(x(4, 3), x(5, 4, 3)), scan(x(4, 3), x(5, 4, 3), shape=(5, 4, 3))),
    (
        r"operand 2 should be int64\[4\]",
        scan(x(4, 3), x(5, 4, 3), ids(4), loop=running_sum(masked=True)),
        scan(x(4, 3), x(5, 4, 3), ids(3), loop=running_sum(masked=True)),
    ),
    ("= exp", scan(x(4, 3), x(5, 4, 3)), scan(x(4, 3), x(5, 4, 3), loop=running_sum(term=wrong_term))),
    ("list of results", scan(x(4, 3), x(5, 4, 3)), scan(x(4, 3), x(5, 4, 3)).args[0]),
]


@pytest.mark.parametrize(("message", "right", "wrong"), FAULTS, ids=[row[1].op.name for row in FAULTS])
def test_a_planted_fault_is_refused(message, right, wrong):
    check_graph(graph_of(right))
    with pytest.raises(InvalidGraph, match=message):
        check_graph(graph_of(wrong))
    with pytest.raises(InvalidGraph, match=message):
        compiler.Executable(graph_of(wrong))


def test_every_input_must_be_bound_once():
    a, b = x(3), x(3)
    with pytest.raises(InvalidGraph, match="not among the graph's inputs"):
        check_graph(Graph([a], [make_node(ops.ADD, a, b)]))
    with pytest.raises(InvalidGraph, match="twice"):
        check_graph(Graph([a, a], [a]))


def test_every_operation_with_machine_code_has_its_operands_checked():
    assert {op for op in COMPILED_OPS if not op.elementwise} - {CONSTANT} <= check.OPERAND_RULES.keys()


def test_no_elementwise_machine_code_is_given_two_dtypes():
    def operands(op):
        parameters = inspect.signature(elementwise.EMITTERS[op].emit).parameters
        return [
            name
            for name in parameters
            if name not in ("fail", "dtype", "size", "wrap", "error", "fuse", "guard")
        ]

    binary = [op for op in elementwise.EMITTERS if len(operands(op)) == 2 and op is not ops.WHOLE_POWER]
    assert len(binary) > 15
    for op in binary:
        params = {"error": (ValueError, "")} if op is ops.CHECK else {}
        with pytest.raises(InvalidGraph, match=r"differ in dtype|not boolean"):
            check_graph(graph_of(make_node(op, x(3, dtype=F32), x(3), **params)))


def test_a_kernel_must_be_given_what_its_program_reads():
    graph = expand(graph_of(scan(x(4, 3), x(5, 4, 3))))
    (kernel,) = [node for node in graph.nodes if node.op is KERNEL]
    check_graph(graph)
    kernel.params = kernel.params | {"steps": 6}
    with pytest.raises(InvalidGraph, match=r"should be float64\[6, 4, 3\]"):
        check_graph(graph)


def test_the_tests_check_every_rewrite(monkeypatch):
    def forgets_to_cast(node, args):
        return ops.ADD(ops.CAST(args[0], dtype=F32), args[1]) if node.op is ops.ADD else evaluate(node, args)

    graph = graph_of(make_node(ops.ADD, x(3), x(3)))
    with pytest.raises(InvalidGraph, match="differ in dtype"):
        rewrite(graph, forgets_to_cast)
    monkeypatch.setattr(check, "checks_every_rewrite", False)
    rewrite(graph, forgets_to_cast)


@pytest.mark.parametrize(("module", "name"), [(executable, "expand"), (lower_step, "simplify")])
@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit], ids=["eager", "jit"])
def test_a_faulty_pass_is_caught_for_users_too(module, name, wrap, monkeypatch):
    real = getattr(module, name)

    def faulty(graph):
        graph = real(graph)
        first, *others = graph.outputs
        return Graph(graph.inputs, [make_node(ops.RESHAPE, first, shape=(1000,)), *others])

    monkeypatch.setattr(check, "checks_every_rewrite", False)
    monkeypatch.setattr(module, name, faulty)
    run = wrap(lambda xs: lg.scan(lambda h, x: (np.sin(h) - np.arctan(x), None), xs[0], xs)[0])
    with pytest.raises(InvalidGraph, match="number of entries"):
        run(np.ones((4, 2, 23)))

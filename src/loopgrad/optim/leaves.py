"""Conversions between the leaves that users pass to an optimizer and the arrays that it computes with."""

import numpy as np

from loopgrad import pytree
from loopgrad.graph.core import Value
from loopgrad.graph.numpy_api.operands import is_weak
from loopgrad.graph.tracer import Tracer
from loopgrad.pytree import PyTree

FLOAT64 = np.dtype(np.float64)


def as_weight(leaf: object) -> Value:
    """A leaf as a plain or traced array of floats or complex numbers. Integers become float64."""
    array: Value = Tracer(leaf.interpreter, leaf.node) if type(leaf) is Tracer else np.asarray(leaf)
    if array.dtype.kind not in "fciu":
        raise TypeError(
            f"an array of {array.dtype} is no weight: close over it, pass it apart, "
            "or keep it in a layer's lg.nn.fixed() field"
        )
    return array if array.dtype.kind in "fc" else array.astype(np.float64)


def as_python_float(x: Value) -> Value:
    """``x`` as a Python float, or the stand-in for one, which does not widen the float32 that it meets."""
    if type(x) is not Tracer:
        return float(x)
    x = x.astype(FLOAT64)
    return Tracer(x.interpreter, x.node, weak=True)


def in_the_form_of(leaf: object, result: Value) -> Value:
    """``result`` as a Python number if ``leaf`` was one, and as an array if ``leaf`` was an array.

    An optimizer computes with arrays, but hands each weight back as the kind of object that came in.
    """
    if type(result) is Tracer:
        return Tracer(result.interpreter, result.node, weak=True) if is_weak(leaf) else result
    if is_weak(leaf):
        return result.item()
    return np.asarray(result) if isinstance(leaf, np.ndarray) else result


def matching_leaves(
    tree: PyTree, structure: pytree.Structure, weights: list[Value], name: str = "grads"
) -> list[Value]:
    """The leaves of ``tree``, each checked against its weight's shape and cast to its weight's type.

    ``structure`` is that of the weights, and ``name`` is what errors call ``tree``.
    """
    leaves, own = pytree.flatten(tree)
    if own != structure:
        names, given = pytree.leaf_names(structure, "params"), pytree.leaf_names(own, name)
        raise ValueError(
            f"{name} must be nested as params are, with the same fixed fields: {names}, but {given} came"
        )
    arrays = []
    for index, (weight, leaf) in enumerate(zip(weights, leaves)):
        array = leaf.astype(weight.dtype) if type(leaf) is Tracer else np.asarray(leaf, weight.dtype)
        if array.shape != weight.shape:
            weight_name = pytree.leaf_names(structure, "params")[index]
            what = "its gradient" if name == "grads" else f"its entry in {name}"
            raise ValueError(f"{weight_name} has shape {weight.shape}, but {what} has shape {array.shape}")
        arrays.append(array)
    return arrays

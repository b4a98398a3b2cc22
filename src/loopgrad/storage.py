"""Nests to and from safetensors files and flat vectors.

Arrays are stored under PyTorch's dotted names. The metadata hold the nest's outline as JSON, so reading
a file runs no code and imports nothing.
"""

import collections
import itertools
import json
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import optree
import safetensors
import safetensors.numpy

from loopgrad import pytree
from loopgrad.nn.checks import key_faults
from loopgrad.nn.layer import Layer, children_of, named_arrays, named_entries

PathLike = str | os.PathLike[str]
_COMPLEX = "loopgrad.complex."  # and an array's name, in the metadata: safetensors has no complex128
FORMAT_VERSION = 1
_KEY = "loopgrad.nest"
_PLAIN = (bool, int, float, str)


def save(path: PathLike, nest: Any) -> None:
    """Writes any nest of weights, or an optimizer's ``state_dict()``. A failure leaves the old file whole."""
    entries = named_entries(nest)
    record = {
        "version": FORMAT_VERSION,
        "outline": _outline(nest, iter(entries.items())),
        "constants": {
            name: leaf
            for name, (leaf, is_array) in entries.items()
            if not is_array and isinstance(leaf, _PLAIN)
        },
    }
    write_arrays(path, named_arrays(nest), {_KEY: json.dumps(record)})


def load(path: PathLike, like: Any = None) -> Any:
    """The nest that was saved; another program's file gives a flat dict.

    With ``like``, the result is built as that nest is, and names and shapes must agree with it.
    """
    arrays, metadata = read_arrays(path)
    if _KEY not in metadata and like is None:
        return arrays
    try:
        record: Any = json.loads(metadata[_KEY]) if _KEY in metadata else {"version": 1, "constants": {}}
        if record["version"] > FORMAT_VERSION:
            raise ValueError(f"its format, version {record['version']}, needs a newer loopgrad")
        if like is not None:
            return fill(like, arrays, record["constants"])
        return _from_outline(record["outline"], {**record["constants"], **arrays})
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged: its outline does not fit its arrays ({error!r})") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def flatten(nest: Any) -> tuple[np.ndarray, Callable[[Any], Any]]:
    """``(vector, unflatten)``. The vector is float64, as SciPy wants; leaves get their own type back."""
    leaves, structure = pytree.flatten(nest)
    arrays = [np.asarray(leaf) for leaf in leaves]
    for name, array in zip(pytree.leaf_names(structure, "nest"), arrays):
        if array.dtype.kind not in "fciu":
            raise TypeError(f"{name} is {array.dtype}, so it is no weight; keep it out of the nest")
    forms = [(array.shape, array.dtype if array.dtype.kind in "fc" else np.dtype(float)) for array in arrays]
    numbers = [type(leaf) in (int, float, complex) for leaf in leaves]
    arrays = list(map(_real_view, arrays))
    ends = np.cumsum([0] + [array.size for array in arrays]).tolist()

    def unflatten(vector: Any) -> Any:
        vector = vector if hasattr(vector, "__array_function__") else np.asarray(vector)
        if vector.shape != (ends[-1],):
            raise ValueError(f"this nest needs a vector of shape {(ends[-1],)}, not {vector.shape}")
        parts = [vector[start:end] for start, end in itertools.pairwise(ends)]
        parts = [
            (x[::2] + 1j * x[1::2] if dtype.kind == "c" else x).reshape(shape).astype(dtype)
            for x, (shape, dtype) in zip(parts, forms)
        ]
        if isinstance(vector, np.ndarray):  # Python's numbers stay weakly typed
            parts = [part.item() if number else part for part, number in zip(parts, numbers)]
        return pytree.unflatten(structure, parts)

    return np.concatenate([np.empty(0), *(array.ravel() for array in arrays)], dtype=np.float64), unflatten


def fill(like: Any, arrays: Mapping[str, np.ndarray], constants: Mapping[str, Any] | None = None) -> Any:
    """``like``, with the values that are stored under its names."""
    entries = named_entries(like)
    wanted = [name for name, (_, is_array) in entries.items() if is_array]
    if faults := key_faults(wanted, arrays):
        raise ValueError(faults)
    leaves = []
    for name, (leaf, is_array) in entries.items():
        if is_array and arrays[name].shape != np.shape(leaf):
            raise ValueError(f"{name} has shape {arrays[name].shape}, where {np.shape(leaf)} is expected")
        leaves.append(_as_form(_form(leaf), arrays[name]) if is_array else (constants or {}).get(name, leaf))
    return _rebuild(like, iter(leaves))


def read_arrays(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """A safetensors file's arrays and metadata."""
    with open(path, "rb") as raw:  # also gives Python's own error for a missing file or a folder
        start = raw.read(4)
    try:
        with safetensors.safe_open(os.fspath(path), framework="np") as file:
            names = file.keys()
            for name in names:
                if (dtype := file.get_slice(name).get_dtype()).startswith(("BF", "F8_", "F6_", "F4")):
                    raise ValueError(f"{name} in {path} is {dtype}, which NumPy lacks: save it as float32")
            arrays = {name: np.array(file.get_tensor(name)) for name in names}
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        advice = "; if torch.save wrote it, use safetensors.torch.save_file" if start == b"PK\3\4" else ""
        raise ValueError(f"{path} is damaged, or is not a safetensors file ({error}){advice}") from None
    for name, x in arrays.items():
        if metadata.pop(_COMPLEX + name, None):
            if x.shape[-1:] != (2,) or x.dtype not in (np.float32, np.float64):
                raise ValueError(f"{path} is damaged: {name} is not the two parts of complex numbers")
            arrays[name] = x.view(np.promote_types(x.dtype, np.complex64))[..., 0]
    return arrays, metadata


def _real_view(x: np.ndarray) -> np.ndarray:
    """Complex numbers with a last axis of their two parts."""
    return x[..., None].view(x.real.dtype) if x.dtype.kind == "c" else x


def write_arrays(path: PathLike, arrays: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    # safetensors copies raw memory, so a transposed or strided array must be laid out first.
    packed = {name: np.asarray(_real_view(np.asarray(array)), order="C") for name, array in arrays.items()}
    metadata = metadata | {_COMPLEX + name: "pairs" for name, x in arrays.items() if np.iscomplexobj(x)}
    write_atomically(path, safetensors.numpy.save(packed, metadata))


def write_atomically(path: PathLike, content: bytes) -> None:
    """Whatever happens meanwhile, ``path`` holds either its old content or all of the new."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
            target.write_bytes(content)
            return
        with open(temporary, "xb") as file:
            if target.exists():
                temporary.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()


def _rebuild(node: Any, leaves: Iterator[Any]) -> Any:
    children = children_of(node)
    if children is None:
        return next(leaves)
    parts = {key: _rebuild(child, leaves) for key, child in children.items()}
    if isinstance(node, Layer):
        return node.from_fields(parts)
    if isinstance(node, collections.defaultdict):
        return collections.defaultdict(node.default_factory, parts)
    if isinstance(node, dict):
        return type(node)(parts)
    if optree.is_namedtuple(node):
        return node._make(parts.values())
    return None if node is None else type(node)(parts.values())


def _form(leaf: Any) -> str:
    return (
        "scalar"
        if isinstance(leaf, np.generic)
        else "number"
        if isinstance(leaf, (*_PLAIN, complex))
        else "array"
    )


def _as_form(form: str, array: np.ndarray) -> Any:
    return array[()] if form == "scalar" else array.item() if form == "number" else array


def _outline(node: Any, entries: Iterator[tuple[str, tuple[Any, bool]]]) -> Any:
    children = children_of(node)
    if children is None:
        name, (leaf, is_array) = next(entries)
        kind = _form(leaf) if is_array else "constant" if isinstance(leaf, _PLAIN) else "object"
        return {"kind": kind, "name": name}
    parts = [_outline(child, entries) for child in children.values()]
    if isinstance(node, Layer):
        return {"kind": "layer", "name": node.full_name(), "keys": list(children), "parts": parts}
    if optree.is_namedtuple(node):
        return {"kind": "namedtuple", "name": type(node).__name__, "keys": list(children), "parts": parts}
    if isinstance(node, dict):
        keys = [key.item() if isinstance(key, np.generic) else key for key in children]
        return {"kind": "dict", "keys": keys, "parts": parts}
    return None if node is None else {"kind": "list" if isinstance(node, list) else "tuple", "parts": parts}


def _from_outline(outline: Any, values: Mapping[str, Any]) -> Any:
    if outline is None:
        return None
    kind, name = outline["kind"], outline.get("name")
    if kind == "object":
        raise ValueError(f"{name} held an object that files cannot, so pass like= with a nest that has it")
    if "parts" not in outline:
        return _as_form(kind, values[name])
    parts = [_from_outline(part, values) for part in outline["parts"]]
    if kind == "layer":
        cls = Layer.classes.get(name)
        # A fixed field with a default may be newer than the file.
        keys = {*outline["keys"], *[key for key in getattr(cls, "fixed_fields", ()) if hasattr(cls, key)]}
        if cls is None or keys != {*cls.weight_fields, *cls.fixed_fields}:
            raise ValueError(f"it holds a {name}, which is not defined here with the same fields; pass like=")
        return cls.from_fields(dict(zip(outline["keys"], parts)))
    if kind == "namedtuple":
        return collections.namedtuple(name, outline["keys"], rename=True)(*parts)
    if kind == "dict":
        return dict(zip(map(_as_key, outline["keys"]), parts))
    return parts if kind == "list" else tuple(parts)


def _as_key(key: Any) -> Any:
    return tuple(map(_as_key, key)) if isinstance(key, list) else key

"""Saving and loading pytrees as safetensors files, and flattening them into one vector.

Arrays are stored under PyTorch's dotted names, so other programs can read the files. The metadata hold a JSON
record with the pytree's *outline* (its containers, as nested dicts) and its *constants* (strings, and the
plain values of layers' fixed fields). Reading a file therefore runs no code and imports nothing.

For example, ``{"w": array, "name": "a"}`` has the array ``w``, the constant ``name``, and this outline:

    {"kind": "dict", "keys": ["w", "name"],
     "parts": [{"kind": "array", "name": "w"}, {"kind": "constant", "name": "name"}]}

The tasks' model files and the exports are written with the lower-level functions here too.
"""

import collections
import itertools
import json
import os
import secrets
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Literal, TypeAlias, TypedDict

import numpy as np
import optree
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike

from loopgrad import pytree
from loopgrad.nn.checks import as_array, describe_key_mismatch
from loopgrad.nn.layer import Entry, Layer, children_of, named_arrays, named_entries
from loopgrad.pytree import PyTree

PathLike: TypeAlias = str | os.PathLike[str]

FORMAT_VERSION = 1
_RECORD_KEY = "loopgrad.nest"  # The metadata key of the JSON record.
# safetensors has no complex128, so complex arrays are stored as pairs of floats. This prefix and the array's
# name make a metadata key that says so.
_COMPLEX_PREFIX = "loopgrad.complex."
_JSON_SCALARS = (bool, int, float, str)
_DTYPES_THAT_NUMPY_LACKS = ("BF", "F8_", "F6_", "F4")  # How safetensors' names for them begin.
_ZIP_SIGNATURE = b"PK\3\4"  # torch.save writes zip archives.

_NumericKind: TypeAlias = Literal["array", "scalar", "number"]
"""What a leaf that is stored as an array was: a NumPy array, a NumPy scalar or a Python number."""


class _Outline(TypedDict, total=False):
    """One node of a pytree, as JSON. The outline of None is None."""

    kind: str
    """A container: "layer", "namedtuple", "dict", "list" or "tuple". A leaf: a ``_NumericKind``, "constant",
    or "object" for a value that a file cannot hold."""
    name: str
    """A leaf's dotted name, or the class of a layer or named tuple."""
    keys: list
    """A dict's keys, or the field names of a layer or named tuple."""
    parts: list["_Outline | None"]
    """A container's children."""


def save(path: PathLike, nest: PyTree) -> None:
    """Writes a pytree of weights, or an optimizer's ``state_dict()``, to a safetensors file.

    Arrays get dotted names, such as ``rnn.weight_ih_l0``. The write is atomic: if it fails, an existing file
    is left whole.

    Args:
        path: The file to write or replace.
        nest: Any mix of dicts, lists, tuples, named tuples and layers, with arrays, numbers, strings or None
            as its leaves. A fixed field that holds another object, such as a function, is not stored, and
            ``load`` then needs ``like``.

    Raises:
        TypeError: If a leaf outside a fixed field is neither numeric nor a string.
        OSError: If the file cannot be written.

    Examples:
        >>> lg.save("model.safetensors", {"head": lg.nn.Linear(3, 2), "epoch": 7})
        >>> lg.load("model.safetensors")["epoch"]
        7
    """
    entries = named_entries(nest)
    constants = {}
    for name, (leaf, is_array) in entries.items():
        if not is_array and isinstance(leaf, _JSON_SCALARS):
            constants[name] = leaf
    record = {
        "version": FORMAT_VERSION,
        "outline": _to_outline(nest, iter(entries.items())),
        "constants": constants,
    }
    write_arrays(path, named_arrays(nest), {_RECORD_KEY: json.dumps(record)})


def load(path: PathLike, like: PyTree = None) -> PyTree:
    """Reads a pytree from a safetensors file. It runs no code from the file, and imports nothing.

    Args:
        path: A file that ``save`` or another program wrote.
        like: A pytree to take the containers and classes from. Its names and shapes must agree with the
            file's. Use it for a layer whose class has moved, or whose fixed field holds a function.

    Returns:
        The saved pytree. A layer's class is looked up among those already defined, and a named tuple comes
            back as a new class with the same fields. Without ``like``, another program's file gives a flat
            dict of arrays.

    Raises:
        ValueError: If the file is damaged, is of a newer format, holds a type that NumPy lacks, does not
            match ``like``, or cannot be rebuilt without ``like``.
        OSError: If the file cannot be read.

    Examples:
        >>> lg.save("layer.safetensors", lg.nn.Linear(3, 2))
        >>> lg.load("layer.safetensors").weight.shape
        (2, 3)
        >>> lg.load("layer.safetensors", like=lg.nn.Linear(3, 5))
        Traceback (most recent call last):
        ValueError: cannot load layer.safetensors: weight has shape (2, 3), where (5, 3) is expected
    """
    arrays, metadata = read_arrays(path)
    if _RECORD_KEY not in metadata:
        if like is None:
            return arrays
        metadata[_RECORD_KEY] = json.dumps({"version": FORMAT_VERSION, "constants": {}})
    try:
        record = json.loads(metadata[_RECORD_KEY])
        if record["version"] > FORMAT_VERSION:
            raise ValueError(f"its format, version {record['version']}, needs a newer loopgrad")
        if like is not None:
            return fill(like, arrays, record["constants"])
        return _from_outline(record["outline"], {**record["constants"], **arrays})
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged: its outline does not fit its arrays ({error!r})") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def flatten(nest: PyTree) -> tuple[np.ndarray, Callable[[ArrayLike], PyTree]]:
    """Joins a pytree's weights into one vector, as ``scipy.optimize`` needs and ``ravel_pytree`` does in JAX.

    Args:
        nest: A pytree of arrays and numbers. A complex number takes two entries of the vector.

    Returns:
        The float64 vector, and a function ``unflatten(vector)`` that builds a pytree like ``nest`` from such
            a vector. It restores each leaf's shape and type, except that integers become floats, and it can
            be differentiated.

    Raises:
        TypeError: If a leaf is not a number, such as a string or an array of bools.

    Examples:
        >>> vector, unflatten = lg.flatten({"a": np.ones(2, np.float32), "b": 3.0})
        >>> vector
        array([1., 1., 3.])
        >>> unflatten(2 * vector)
        {'a': array([2., 2.], dtype=float32), 'b': 6.0}
    """
    leaves, structure = pytree.flatten(nest)
    arrays = [np.asarray(leaf) for leaf in leaves]
    for name, array in zip(pytree.leaf_names(structure, "nest"), arrays):
        if array.dtype.kind not in "fciu":
            raise TypeError(f"{name} is {array.dtype}, so it is no weight; keep it out of the pytree")
    shapes = [array.shape for array in arrays]
    dtypes = [array.dtype if array.dtype.kind in "fc" else np.dtype(float) for array in arrays]
    are_python_numbers = [type(leaf) in (int, float, complex) for leaf in leaves]
    pieces = [_as_real_pairs(array).ravel() for array in arrays]
    offsets = list(itertools.accumulate((piece.size for piece in pieces), initial=0))

    def unflatten(vector: ArrayLike) -> PyTree:
        vector = as_array(vector)
        if vector.shape != (offsets[-1],):
            raise ValueError(f"this pytree needs a vector of shape {(offsets[-1],)}, not {vector.shape}")
        new_leaves = []
        for index, (start, end) in enumerate(itertools.pairwise(offsets)):
            piece = vector[start:end]
            if dtypes[index].kind == "c":
                piece = piece[::2] + 1j * piece[1::2]
            leaf = piece.reshape(shapes[index]).astype(dtypes[index])
            # A Python number stays one where it is not traced, since a float64 array would widen float32.
            is_number = are_python_numbers[index] and isinstance(vector, np.ndarray)
            new_leaves.append(leaf.item() if is_number else leaf)
        return pytree.unflatten(structure, new_leaves)

    # The empty array serves a pytree that has no leaves.
    return np.concatenate([np.empty(0), *pieces], dtype=np.float64), unflatten


def fill(
    like: PyTree, arrays: Mapping[str, np.ndarray], constants: Mapping[str, object] | None = None
) -> PyTree:
    """Builds a pytree with the containers of ``like``, and with the leaves that are given by dotted name.

    The arrays' names and shapes must be exactly those of ``like``. A constant that is not given is kept.
    """
    entries = named_entries(like)
    wanted = [name for name, entry in entries.items() if entry.is_array]
    if mismatch := describe_key_mismatch(wanted, arrays):
        raise ValueError(mismatch)
    leaves = []
    for name, (leaf, is_array) in entries.items():
        if not is_array:
            leaves.append((constants or {}).get(name, leaf))
        elif arrays[name].shape != np.shape(leaf):
            raise ValueError(f"{name} has shape {arrays[name].shape}, where {np.shape(leaf)} is expected")
        else:
            leaves.append(_restore_leaf(_numeric_kind(leaf), arrays[name]))
    return _replace_leaves(like, iter(leaves))


def read_arrays(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Reads a safetensors file's arrays and metadata, restoring complex arrays from their pairs of floats."""
    # Opening the file here also gives Python's own error for a missing file or a folder.
    with open(path, "rb") as raw:
        is_zip = raw.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
    try:
        with safetensors.safe_open(os.fspath(path), framework="np") as file:
            names = file.keys()
            for name in names:
                dtype = file.get_slice(name).get_dtype()
                if dtype.startswith(_DTYPES_THAT_NUMPY_LACKS):
                    raise ValueError(f"{name} in {path} is {dtype}, which NumPy lacks: save it as float32")
            arrays = {name: np.array(file.get_tensor(name)) for name in names}
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        advice = "; if torch.save wrote it, use safetensors.torch.save_file" if is_zip else ""
        raise ValueError(f"{path} is damaged, or is not a safetensors file ({error}){advice}") from None
    for name, array in arrays.items():
        if metadata.pop(_COMPLEX_PREFIX + name, None):
            if array.shape[-1:] != (2,) or array.dtype not in (np.float32, np.float64):
                raise ValueError(f"{path} is damaged: {name} is not the two parts of complex numbers")
            arrays[name] = array.view(np.promote_types(array.dtype, np.complex64))[..., 0]
    return arrays, metadata


def write_arrays(path: PathLike, arrays: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Writes arrays and metadata atomically as a safetensors file, with complex arrays as pairs of floats."""
    packed = {}
    metadata = dict(metadata)
    for name, array in arrays.items():
        # safetensors copies raw memory, so a transposed or strided array must be made contiguous first.
        packed[name] = np.asarray(_as_real_pairs(np.asarray(array)), order="C")
        if np.iscomplexobj(array):
            metadata[_COMPLEX_PREFIX + name] = "pairs"
    write_atomically(path, safetensors.numpy.save(packed, metadata))


def write_atomically(path: PathLike, content: bytes) -> None:
    """Writes a file so that, whatever fails meanwhile, it holds either its old content or all of the new.

    The content goes to a temporary file in the same folder, which is then renamed. A symbolic link is
    followed, and an existing file keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    # The name is cut short, so that the temporary one stays within the file system's limit.
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        if target.exists() and not target.is_file():  # A device or a pipe must not be replaced.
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
        # The error should name the user's path, and not the temporary file.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()


def _as_real_pairs(x: np.ndarray) -> np.ndarray:
    """Views a complex array as floats, with a new last axis of (real, imaginary). Others pass unchanged."""
    return x[..., None].view(x.real.dtype) if x.dtype.kind == "c" else x


def _numeric_kind(leaf: object) -> _NumericKind:
    """Tells what a numeric leaf is, so that it can come back from a file as the same kind of object."""
    if isinstance(leaf, np.generic):
        return "scalar"
    if isinstance(leaf, (*_JSON_SCALARS, complex)):
        return "number"
    return "array"


def _restore_leaf(kind: str, stored: PyTree) -> PyTree:
    """Turns a stored 0-d array back into the NumPy scalar or Python number that it was. The rest stays."""
    if kind == "scalar":
        return stored[()]
    if kind == "number":
        return stored.item()
    return stored


def _replace_leaves(node: PyTree, leaves: Iterator[PyTree]) -> PyTree:
    """Copies the containers of ``node``, taking new leaves in the order of ``named_entries``."""
    if node is None:
        return None
    children = children_of(node)
    if children is None:
        return next(leaves)
    parts = {key: _replace_leaves(child, leaves) for key, child in children.items()}
    if isinstance(node, Layer):
        return node.from_fields({str(name): part for name, part in parts.items()})
    if isinstance(node, collections.defaultdict):
        return collections.defaultdict(node.default_factory, parts)
    if isinstance(node, dict):
        return type(node)(parts)
    if optree.is_namedtuple(node):
        return node._make(parts.values())
    return type(node)(parts.values())


def _to_outline(node: PyTree, entries: Iterator[tuple[str, Entry]]) -> _Outline | None:
    """Describes the containers of ``node`` as JSON. ``entries`` yields its named leaves, depth first."""
    if node is None:
        return None
    children = children_of(node)
    if children is None:
        name, (leaf, is_array) = next(entries)
        if is_array:
            return {"kind": _numeric_kind(leaf), "name": name}
        return {"kind": "constant" if isinstance(leaf, _JSON_SCALARS) else "object", "name": name}
    parts = [_to_outline(child, entries) for child in children.values()]
    if isinstance(node, Layer):
        return {"kind": "layer", "name": node.full_name(), "keys": list(children), "parts": parts}
    if optree.is_namedtuple(node):
        return {"kind": "namedtuple", "name": type(node).__name__, "keys": list(children), "parts": parts}
    if isinstance(node, dict):
        keys = [key.item() if isinstance(key, np.generic) else key for key in children]
        return {"kind": "dict", "keys": keys, "parts": parts}
    return {"kind": "list" if isinstance(node, list) else "tuple", "parts": parts}


def _from_outline(outline: _Outline | None, values: Mapping[str, object]) -> PyTree:
    """Rebuilds the pytree that an outline describes, from the file's arrays and constants by name."""
    if outline is None:
        return None
    kind = outline["kind"]
    if kind == "object":
        raise ValueError(
            f"{outline['name']} held an object that files cannot, so pass like= with a pytree that has it"
        )
    if "parts" not in outline:
        return _restore_leaf(kind, values[outline["name"]])
    parts = [_from_outline(part, values) for part in outline["parts"]]
    if kind == "layer":
        return _rebuild_layer(outline["name"], dict(zip(outline["keys"], parts)))
    if kind == "namedtuple":
        return collections.namedtuple(outline["name"], outline["keys"], rename=True)(*parts)
    if kind == "dict":
        return dict(zip(map(_restore_key, outline["keys"]), parts))
    return parts if kind == "list" else tuple(parts)


def _rebuild_layer(full_name: str, fields: dict[str, PyTree]) -> Layer:
    """Makes a saved layer, if a class of that name is already defined and still has the same fields."""
    cls = Layer.classes.get(full_name)
    if cls is not None:
        # A fixed field with a default may have been added since the file was written.
        with_defaults = {name for name in cls.fixed_fields if hasattr(cls, name)}
        if fields.keys() | with_defaults == {*cls.weight_fields, *cls.fixed_fields}:
            return cls.from_fields(fields)
    raise ValueError(f"it holds a {full_name}, which is not defined here with the same fields; pass like=")


def _restore_key(key: Hashable | list) -> Hashable:
    """Turns a dict key that JSON stored as a list back into a tuple."""
    return tuple(map(_restore_key, key)) if isinstance(key, list) else key

"""What tasks share when a run starts from an earlier model (``--from``, or ``start_from=``).

The earlier model's weights only mean something with its columns and scaling, so those are kept. New classes,
categories and characters are appended to the old ones, and the weights grow to make room for them.
"""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np

from loopgrad import nn
from loopgrad.readers import Column, Table, columns
from loopgrad.readers.arguments import option
from loopgrad.readers.table import listed
from loopgrad.tasks.model import Meta, Model

T = TypeVar("T")


def kept(name: str, given: T | None, earlier: T) -> T:
    """The earlier model's value of an option that a run cannot change.

    Args:
        name: The option's name in Python, such as ``"target"``.
        given: What the user gave now, or None if they left the option out.
        earlier: What the earlier model was trained with.

    Raises:
        ValueError: If the user gave another value.
    """
    if given is not None and given != earlier:
        raise ValueError(
            f"{option(name)} is {_shown(given)} here, but {_shown(earlier)} in the model of "
            f"{option('start_from')}, whose weights depend on it; leave {option(name)} out, or train a new "
            f"model without {option('start_from')}"
        )
    return earlier


def _shown(value: object) -> str:
    """An option's value for a message."""
    if isinstance(value, list | tuple):
        return listed(value) or "none"
    return "none" if value is None else str(value)


def grown(array: np.ndarray, size: int, fill: float | np.ndarray = 0.0) -> np.ndarray:
    """The array with its first axis lengthened to ``size``, by rows of ``fill``."""
    added = np.broadcast_to(fill, (size - len(array), *array.shape[1:]))
    return np.concatenate([array, added], dtype=array.dtype)


def as_layer(fitted: Mapping[str, np.ndarray]) -> nn.Linear:
    """A ridge regression's ``weight`` (inputs, outputs) and ``bias`` as a layer, to be grown like one."""
    return nn.Linear(1, 1, rng=0).replace(weight=fitted["weight"].T, bias=fitted["bias"])


def as_fitted(layer: nn.Linear) -> dict[str, np.ndarray]:
    """A linear layer as the ``weight`` (inputs, outputs) and ``bias`` of a ridge, for ``Model.fitted``.

    A ridge regression is turned into a layer (``as_layer``) to make room for new inputs or classes. This
    turns it back.
    """
    return {"weight": np.array(layer.weight.T), "bias": np.array(layer.bias)}


def kept_kind(classes: bool | None, start: Model) -> bool:
    """Whether the earlier model is a classifier, which ``--classes`` and ``--regression`` cannot change."""
    is_classifier = "labels" in start.meta
    if classes is not None and classes != is_classifier:
        given, kind = option("classes", bool(classes)), "regression" if classes else "classifier"
        raise ValueError(
            f"the model of {option('start_from')} is a {kind}; leave {given} out, or train without "
            f"{option('start_from')}"
        )
    return is_classifier


def check_columns(
    table: Table,
    roles: Mapping[str, tuple[str | int | None, str]],
    used: Iterable[str],
    ignore: Iterable[str | int],
) -> list[str]:
    """Refuses options that name other columns than the earlier model reads, and returns the ignored names.

    Args:
        table: The new data.
        roles: For each option such as ``"target"``, the column that the user gave or None, and the earlier
            one.
        used: The other columns that the earlier model reads.
        ignore: The columns that the user wants left out.
    """
    for role, (given, earlier) in roles.items():
        if given is not None and table.column(given) is not table.find(earlier):
            kept(role, table.column(given).name, earlier)
    ignored = columns.other_columns(table, [], ignore)[1]
    needed = [table.find(name) for name in (*used, *(earlier for _, earlier in roles.values()))]
    if clashing := [name for name in ignored if table.find(name) in needed]:
        raise ValueError(
            f"{option('ignore')} names {listed(clashing)}, which the model of {option('start_from')} reads; "
            f"to drop a column, train without {option('start_from')}"
        )
    return ignored


def with_missing_codes(layout: columns.Layout, missing: Iterable[str | float]) -> columns.Layout:
    """An earlier model's ``layout``, in which the codes of ``--missing`` also mean a missing value.

    The layout records how that model's table was read, with a cleaning plan for each column. An entry of
    ``missing`` is ``CODE`` for all columns, or ``COLUMN=CODE`` for one.
    """
    given = [str(code) for code in np.atleast_1d(np.array(missing, object)) if code is not None]
    if not given:
        return layout
    untouched: Meta = {"codes": [], "unit": None, "guesses": False, "flags": False}
    plans = {name: dict(layout.get("cleaning", {}).get(name, untouched)) for name in layout["names"]}
    header = Table([Column(name, [""]) for name in plans], origin=f"the model of {option('start_from')}")
    for entry in given:
        name, _, code = entry.rpartition("=")
        for plan in [plans[header.column(name).name]] if name else plans.values():
            plan["codes"] = list(dict.fromkeys([*plan["codes"], code]))
            if not code:  # An empty code says that no number is to be guessed missing.
                plan["guesses"] = False
    return layout | {"cleaning": plans}

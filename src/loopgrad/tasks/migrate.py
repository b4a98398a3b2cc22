"""Brings the ``meta`` of an older model file up to date.

Every file passes through ``migrate`` as it is opened, so that no model has to ask which release wrote it.
Each entry that is added here has the value under which the model predicts as it did.
"""

from loopgrad.tasks.model import Meta


def migrate(kind: str, meta: Meta) -> Meta:
    """The meta of a model of that kind, with the entries that its release did not write yet."""
    if kind == "table":
        # Format 1 clipped every input at 6 standard deviations, and did not soften the tails.
        return {"reach": 6.0, "bend": None} | meta
    if kind == "audio":
        # Format 1 removed no delay, so its net has learned whatever delay the recordings had.
        # Formats 1 and 2 added the input to the net's output at its full level.
        return {"delay": None, "dry_gain": 1.0} | meta
    if kind == "series" and "variant" not in meta:
        # Format 1 had one kind of forecaster, without quantiles, and at most one key column.
        group = [meta["group"]] if isinstance(meta["group"], str) else meta["group"]
        return meta | {"variant": None, "group": group, "gaps": "missing", "written": [], "seen": None}
    if kind == "series" and meta["variant"] == "forecast" and "net_share" not in meta:
        # Format 2 had no smoothing, and wrote the gaps between its quantiles over the option --gaps.
        net_alone = {"net_share": 1.0, "least_values": 0, "quantile_gaps": meta["gaps"]}
        return meta | net_alone | {"varies": _series_that_varied(meta)}
    return meta


def _series_that_varied(meta: Meta) -> list[int]:
    """``meta["varies"]`` for a format 2 forecaster, which lacks it: 1 for each series that was not flat.

    A flat series is recognised by its scale, which is then a stand-in: the size of its centre.
    """
    return [
        int(scale[0] != abs(center[0]) or quiet > 0.01)
        for center, scale, quiet in zip(meta["center"], meta["scale"], meta["quiet"])
    ]

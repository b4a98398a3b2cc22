"""``loopgrad export``."""

from pathlib import Path
from typing import Annotated

import typer

from loopgrad.cli.common import CellOption, ForceOption, ModelArgument, check_output, say
from loopgrad.export import plug_ins, to_guitarml, to_onnx
from loopgrad.tasks.model_file import load_model


def export(
    path: ModelArgument,
    out: Annotated[
        Path, typer.Argument(metavar="OUT.onnx|OUT.json", help="ONNX, or the JSON of GuitarML's plug-ins.")
    ],
    cell: CellOption = None,
    lengths: Annotated[
        bool, typer.Option("--lengths", help="Let the ONNX model take each row's length as an input.")
    ] = False,
    force: ForceOption = False,
) -> None:
    """Write a model for another run-time."""
    if out.suffix.lower() not in (".onnx", ".json"):
        raise ValueError(f"the output must end in .onnx or .json, and {out} does not")
    check_output(out, [path], force)
    model = load_model(path, cell)
    if out.suffix.lower() == ".json":
        to_guitarml(model, out)
        say(plug_ins(model))
    else:
        graph = to_onnx(model, out, lengths=lengths).graph
        for way, values in (("in ", graph.input), ("out", graph.output)):
            for value in values:
                sizes = [str(axis.dim_param or axis.dim_value) for axis in value.type.tensor_type.shape.dim]
                say(f"{way} {value.name} ({', '.join(sizes)})")
    say(f"Wrote {out}")

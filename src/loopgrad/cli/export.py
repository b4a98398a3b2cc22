"""``loopgrad export``."""

from pathlib import Path
from typing import Annotated

import typer

from loopgrad.cli.common import CellOption, ForceOption, ModelArgument, say
from loopgrad.export import c, plug_ins, to_guitarml, to_nam, to_onnx
from loopgrad.tasks.model_file import load_model
from loopgrad.tasks.paths import check_output
from loopgrad.tasks.series import Smoother


def export(
    path: ModelArgument,
    out: Annotated[
        Path,
        typer.Argument(
            metavar="OUT", help="A file ending in .onnx, .c, .nam (Neural Amp Modeler) or .json (GuitarML)."
        ),
    ],
    cell: CellOption = None,
    lengths: Annotated[
        bool, typer.Option("--lengths", help="Let the ONNX model take each row's length as an input.")
    ] = False,
    max_steps: Annotated[
        int, typer.Option(help="The longest sequence that the C of a sequences model has room for.")
    ] = c.MAX_STEPS,
    quantiles: Annotated[
        bool, typer.Option("--quantiles", help="Let a forecaster give its quantiles after the mean.")
    ] = False,
    force: ForceOption = False,
) -> None:
    """Write a model for another run-time."""
    ending = out.suffix.lower()
    if ending not in (".onnx", ".c", ".nam", ".json"):
        raise ValueError(f"the output must end in .onnx, .c, .nam or .json, and {out} does not")
    if lengths and ending != ".onnx":
        raise ValueError("--lengths is for .onnx alone")
    files = c.files(out) if ending == ".c" else [out]
    for file in files:
        check_output(file, [path], force)
    model = load_model(path, cell)
    if quantiles:
        if not isinstance(model, Smoother):
            raise ValueError(f"--quantiles is for a forecaster that has them, and {path} has none")
        model = model.with_quantiles()
    if ending == ".c":
        footprint = c.to_c(model, out, max_steps=max_steps)
        say(
            f"The weights take {footprint.weight_bytes:,} bytes (flash), "
            f"and each stream's state {footprint.state_bytes:,} bytes (RAM)."
        )
    elif ending == ".nam":
        to_nam(model, out)
    elif ending == ".json":
        to_guitarml(model, out)
        say(plug_ins(model))
    else:
        graph = to_onnx(model, out, lengths=lengths).graph
        for way, values in (("in ", graph.input), ("out", graph.output)):
            for value in values:
                sizes = [str(axis.dim_param or axis.dim_value) for axis in value.type.tensor_type.shape.dim]
                say(f"{way} {value.name} ({', '.join(sizes)})")
    say(f"Wrote {' and '.join(map(str, files))}")

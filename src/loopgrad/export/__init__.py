"""Exports models for other run-times: ONNX and C for any cell, and the files of audio plug-ins.

For ONNX and C, a trained model, a layer or a step first becomes a ``Stream`` (``streams``). That is traced to
a graph, and *lowered*: rewritten into the operations that the format has (``program``, with each format's
``lowering``). The packages ``onnx`` and ``c`` then write it out. The plug-in formats hold weights alone
(``audio``, ``nam`` and ``guitarml``).
"""

from loopgrad.export.c import Footprint, step_to_c, to_c
from loopgrad.export.guitarml import plug_ins, to_guitarml
from loopgrad.export.nam import to_nam
from loopgrad.export.onnx import function_to_onnx, step_to_onnx, to_onnx

__all__ = [
    "Footprint",
    "function_to_onnx",
    "plug_ins",
    "step_to_c",
    "step_to_onnx",
    "to_c",
    "to_guitarml",
    "to_nam",
    "to_onnx",
]

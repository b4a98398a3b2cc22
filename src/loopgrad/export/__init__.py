"""Models for other run-times: ONNX and C for any cell, and the files of audio plug-ins."""

from loopgrad.export.c import step_to_c, to_c
from loopgrad.export.guitarml import plug_ins, to_guitarml
from loopgrad.export.nam import to_nam
from loopgrad.export.onnx import function_to_onnx, step_to_onnx, to_onnx

__all__ = [
    "function_to_onnx",
    "plug_ins",
    "step_to_c",
    "step_to_onnx",
    "to_c",
    "to_guitarml",
    "to_nam",
    "to_onnx",
]

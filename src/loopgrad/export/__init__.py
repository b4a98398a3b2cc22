"""Models for other run-times: ONNX for any cell, and the JSON of GuitarML's plug-ins.

On the way to ONNX, ``lowering`` traces a function into operations that ONNX has, ``sizes`` frees time and
batch, and ``writer`` names each node's operator.
"""

from loopgrad.export.guitarml import plug_ins, to_guitarml
from loopgrad.export.interfaces import function_to_onnx, step_to_onnx, to_onnx

__all__ = ["function_to_onnx", "plug_ins", "step_to_onnx", "to_guitarml", "to_onnx"]

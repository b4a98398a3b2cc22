"""A suite is a function of a ``Bench`` that returns a table."""

from . import scaling, speed

SUITES = {
    "main": speed.main,
    "flops": speed.flops,
    "cells": speed.other_cells,
    "predict": speed.predict,
    "lengths": speed.lengths,
    "first": speed.first_gradient,
    "model": speed.model,
    "steps": scaling.steps,
    "memory": scaling.memory,
    "compile": scaling.compilation,
}

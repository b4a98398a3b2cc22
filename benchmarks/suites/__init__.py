"""A suite is a function of a ``Bench`` that returns a table."""

from . import loops, modules, scaling, science, speed

SUITES = {
    "training": speed.training,
    "gallery": speed.gallery,
    "kalman": speed.kalman_fit,
    "science": science.examples,
    "filters": science.filters,
    "rk4": science.runge_kutta,
    "jacobian": science.tall_jacobian,
    "loops": loops.against_scans,
    "gradient": speed.gradient,
    "flops": speed.flops,
    "lengths": speed.lengths,
    "call": speed.call,
    "first": speed.first_step,
    "text": speed.text_epochs,
    "predict": speed.predict,
    "torch": speed.inside_pytorch,
    "modules": modules.libraries,
    "stream": speed.stream,
    "c": speed.exported_c,
    "peak": scaling.peak,
    "memory": scaling.memory,
    "steps": scaling.steps,
    "compile": scaling.compilation,
}

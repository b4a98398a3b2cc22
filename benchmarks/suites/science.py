"""Speed on scientific models: filters with large matrices, differential equations and tall Jacobians."""

from ..cases import SCIENCE, SWEEP, Predation
from ..report import Table, ratio
from .speed import JAXES, compare, examples_against_jax


def examples(bench):
    """whole steps of the gallery's solvers and large filters, against JAX"""
    return examples_against_jax(bench, "Solvers and large filters against the faster JAX", SCIENCE)


def filters(bench):
    """the gradient of a Kalman filter with 2 to 200 observed series, against JAX"""
    table = Table("A Kalman filter of 8 states against the faster JAX")
    for case in bench.select(SWEEP):
        times = compare(bench, "gradient", case, JAXES, ["loopgrad"])
        table.rows.append({"update": case.cell, "series": case.series} | times)
    table.sum_up("speed-up, worst", min, table.column("speed-up"))
    return table


def runge_kutta(bench):
    """the gradient through Runge-Kutta steps of two states, against JAX and C written by hand"""
    table = Table("Lotka-Volterra by RK4 against a gradient written by hand")
    for case in bench.select([Predation("stack"), Predation("tuple")]):
        times = compare(bench, "gradient", case, [*JAXES, "c-by-hand"], ["loopgrad"], unit="µs")
        del times["speed-up"]
        share = ratio(times["loopgrad µs"], times["C by hand µs"])
        table.rows.append({"state": case.cell} | times | {"times C's": share})
    return table


def tall_jacobian(bench):
    """the Jacobian of 10,000 residuals for 6 parameters, against jax.jacfwd"""
    table = Table("A tall Jacobian against the faster JAX")
    for case in bench.select([Predation(form, "jacobian", 5000) for form in ("stack", "tuple")]):
        table.rows.append({"state": case.cell} | compare(bench, "forward_pass", case, JAXES, ["loopgrad"]))
    return table

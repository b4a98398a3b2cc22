"""The sentences that explain a derivation's notation. Each appears only if some formula needs it."""

from loopgrad.graph import linalg
from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.derivation.entries import Entry, Equation, Words
from loopgrad.show.formulas.expressions import (
    IDENTITY,
    Apply,
    Delta,
    Expr,
    MatrixCall,
    Ref,
    Symbol,
    number,
    transposed,
    walk,
)
from loopgrad.show.formulas.linear_algebra import matrix_call
from loopgrad.show.formulas.styles import RELATIONS
from loopgrad.show.language import message


def conventions(circuit: Circuit, entries: list[Entry], matrix: bool) -> list[Words]:
    """The sentences for a derivation with these entries, which with ``matrix`` are in matrix form."""
    equations = [part for entry in entries for part in entry.parts if isinstance(part, Equation)]
    used = [expr for equation in equations for form in equation.forms for expr in walk(form)]

    sentences = [Words("A slope written with ∂ is local: it holds the other variables of its formula fixed.")]
    if any(isinstance(x, Delta) or (isinstance(x, Apply) and x.function in RELATIONS) for x in used):
        sentences.append(Words("The indicator 1(…) is 1 where its condition holds and 0 elsewhere."))
    if not circuit.notation.states and any(isinstance(x, Delta) and x.is_kronecker for x in used):
        sentences.append(Words("Kronecker's δ is 1 where its two indices are equal and 0 elsewhere."))
    if circuit.cells:
        template = message(
            "The index {t} is the step, and counts from 1. Other indices pick entries, from 0."
        )
        sentences.append(Words(template, t=_step_letter(circuit)))
    elif not circuit.is_scalar:
        sentences.append(Words("Indices count from 0."))
    if matrix and any(isinstance(x, Ref) and len(x.indices) < len(x.symbol.shape) for x in used):
        if circuit.output.in_linear_algebra:
            sentences.append(Words("Vectors are columns, though their numbers are listed in a row."))
        else:
            sentences.append(Words("Vectors are rows."))
        sentences.append(Words("Squares, fractions, ⊙ and functions of one number act entry by entry."))
    return sentences + _matrix_functions(circuit, used)


def _step_letter(circuit: Circuit) -> Expr:
    """The letter of time indices, as a formula."""
    letter = circuit.notation.step_letter
    return Ref(Symbol(letter.rstrip("′"), ()))


def _matrix_functions(circuit: Circuit, used: list[Expr]) -> list[Words]:
    """A sentence that defines each function of whole matrices among the expressions ``used``."""
    names = {x.function for x in used if isinstance(x, MatrixCall | Apply)}
    letter = next((c for c in "XMZYWBC" if c not in circuit.notation.taken), "X")
    x = Ref(Symbol(letter, ()))
    sentences = []
    if identities := [part for part in used if isinstance(part, Ref) and part.symbol.is_identity]:
        symbols = dict.fromkeys(ref.symbol for ref in identities if ref != IDENTITY)
        shown: list[Expr] = [Ref(symbol) for symbol in symbols]
        sentences.append(Words("The identity matrix is written {name}.", name=shown or [IDENTITY]))
    if "inv" in names:
        inverse = matrix_call(linalg.INV, x)
        template = message(
            "{inverse} is the inverse of the matrix {x}, and {transpose} is the transpose of that."
        )
        sentences.append(Words(template, inverse=inverse, x=x, transpose=transposed(inverse)))
    if "chol" in names:
        template = message(
            "{factor} is the lower Cholesky factor of {x}. It reads only the lower triangle of {x}."
        )
        sentences.append(Words(template, factor=matrix_call(linalg.CHOLESKY, x), x=x))
    templates = {
        "tr": message("{call} is the trace of {x}, the sum of its diagonal."),
        "diag": message(
            "{call} is the diagonal of a matrix {x}, or the diagonal matrix made of a vector {x}."
        ),
        "tril": message(
            "{call} is {x} with zeros above the diagonal, and {strict} has zeros on the diagonal too."
        ),
        "triu": message("{call} is {x} with zeros below the diagonal."),
        "Phi": message("{call} is the lower triangle of {x} with its diagonal halved."),
    }
    for name, template in templates.items():
        if name in names:
            sentences.append(
                Words(template, call=Apply(name, (x,)), strict=Apply(name, (x, number(-1))), x=x)
            )
    return sentences

"""Turning expressions into text: choosing index letters, and placing signs, fractions and brackets.

This is the last stage for every formula, in the table, the derivation and the pictures. The ``Printer``
decides the structure, and a ``Style`` supplies the characters or the markup.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from fractions import Fraction
from typing import NamedTuple

from loopgrad.show.figures import entry_grid, format_number
from loopgrad.show.formulas.expressions import (
    IDENTITY,
    ONE,
    TRANSPOSED,
    Add,
    Apply,
    ArrayValue,
    Brace,
    Chain,
    Counter,
    Delta,
    Expr,
    Index,
    Lookup,
    MatrixCall,
    Multiply,
    Number,
    Opaque,
    Partial,
    Power,
    Ref,
    Scalar,
    Span,
    Sum,
    Symbol,
    TotalDerivative,
    axes_of,
    divisor,
    factors_of,
    free_counters,
    name_parts,
    number,
)
from loopgrad.show.formulas.styles import GREEK, RELATIONS, Style
from loopgrad.show.language import translate

MOST_ARGUMENTS = 6  # that are printed of an opaque operation
_TIME_LETTERS = "tτ"  # no other index gets these, so that a step is never taken for an entry
_SPARE_LETTERS = "jlkimprsuvwabcdefghqxyz"


@dataclass
class Notation:
    """The facts about a whole circuit that affect how each of its formulas is printed."""

    output: Symbol
    """The function's result: the L in dL/dx."""
    taken: set[str]
    """The names of variables, which cannot also serve as index letters."""
    has_horizon: bool
    """Whether the letter T can stand for the number of time steps."""
    states: int
    """How many scan states there are. If there is any, δ means a state's gradient, and not Kronecker's δ."""
    identity: str = "I"
    """The name of an identity matrix."""

    @property
    def step_letter(self) -> str:
        """The letter of a time index."""
        return _first_unused(_TIME_LETTERS, self.taken)


def _first_unused(letters: str, used: set[str]) -> str:
    """The first of ``letters`` that is not used, with as many primes as that takes."""
    candidates = (c + "′" * primes for primes in itertools.count() for c in letters)
    return next(name for name in candidates if name not in used)


class Level(IntEnum):
    """The precedence of printed text. Text is bracketed if its level is lower than its context requires."""

    SUM = 0
    SIGNED = 1  # a term with a leading minus
    OPEN = 2  # ends in a Σ, which would swallow any factor printed after it
    PRODUCT = 3
    POWER = 4
    ATOM = 5


Text = tuple[str, Level]
"""Printed text and its precedence."""


class _Letter(NamedTuple):
    """How a counter is printed: its letter, and the number it counts from, which is 1 for time and else 0."""

    name: str
    origin: int


@dataclass(frozen=True)
class _Written(Expr):
    """A fraction that has already been printed, wrapped so that it can be a factor of a product."""

    text: str


class Printer:
    """Prints expressions when called.

    Each free counter has the same letter in all those given ``together``.
    """

    def __init__(self, notation: Notation, style: Style, together: Sequence[Expr]) -> None:
        self.notation, self.style = notation, style
        self.letters: dict[Counter, _Letter] = {}
        """The letter of each counter that is in scope."""
        for expr in together:
            # The denominator of a slope chooses first, so that it keeps the letters of its gradient.
            for part in (expr.bottom, expr.top) if isinstance(expr, Partial) else (expr,):
                for counter in free_counters(part):
                    if counter not in self.letters:
                        self.letters[counter] = self._choose_letter(counter, together)

    def __call__(self, expr: Expr) -> str:
        return self._text(expr)[0]

    def terms(self, expr: Expr) -> list[str]:
        """The printed terms of ``expr``, between which a line may break.

        All but the first start with a sign.
        """
        if not isinstance(expr, Add):
            return [self(expr)]
        first, *others = [self._at_least(Level.SIGNED, term) for term in expr.terms]
        minus = self.style.minus
        signed = [f"{minus} {x.removeprefix(minus)}" if x.startswith(minus) else f"+ {x}" for x in others]
        return [first, *signed]

    def ranges(self, exprs: Sequence[Expr]) -> list[str]:
        """Remarks such as "k = 0, …, 3", for the index letters whose range the reader could not tell.

        Those are the ones that run over no whole axis in ``exprs``, as in a slice.
        """
        return [
            f"{letter.name} = 0, …, {counter.size - 1}"
            for counter, letter in self.letters.items()
            if not axes_of(counter, exprs)
        ]

    def _choose_letter(self, counter: Counter, exprs: Sequence[Expr]) -> _Letter:
        """An unused letter for ``counter``: preferably its axis's, and at worst a primed one."""
        axes = axes_of(counter, exprs)
        is_time = any(axis in symbol.times for symbol, axis in axes)
        used = self.notation.taken.union(letter.name for letter in self.letters.values())
        if is_time:
            return _Letter(_first_unused(_TIME_LETTERS, used), origin=1)
        preferred = "k"
        if axes:
            symbol, axis = axes[0]
            preferred = symbol.letters.get(axis, preferred)
        return _Letter(_first_unused(preferred + _SPARE_LETTERS, used), origin=0)

    def _at_least(self, level: Level, expr: Expr) -> str:
        """Print ``expr``, in brackets if its precedence is below ``level``."""
        text, own = self._text(expr)
        return text if own >= level else self.style.brackets(text)

    def _text(self, expr: Expr) -> Text:
        """Print any expression, without outer brackets."""
        style = self.style
        match expr:
            case Number(Fraction(denominator=1) as value) | Number(float(value)):
                return self._number(float(value))
            case ArrayValue(array) if array.size == 1:
                return self._number(array.flat[0])
            case ArrayValue(array):
                return style.array(entry_grid(array)), Level.ATOM
            case _Written(text):
                return text, Level.PRODUCT
            case Ref() if expr == IDENTITY:
                return style.symbol(Symbol(self.notation.identity, ()), []), Level.ATOM
            case Ref():
                return self._ref(expr)
            case TotalDerivative(ref):
                return style.derivative("d", style.symbol(self.notation.output, []), self(ref)), Level.PRODUCT
            case Partial(top, bottom):
                return style.derivative("∂", self(top), self(bottom)), Level.PRODUCT
            case Add():
                return " ".join(self.terms(expr)), Level.SUM
            case Chain(factors, "·"):
                return self._product(factors, style.dot)
            case Chain():
                return self._array_product(expr)
            case Power() if divisor(expr) is None:
                return self._power(expr), Level.POWER
            case Multiply() | Power() | Number():
                return self._quotient(factors_of(expr))
            case Apply(function, (a, b)) if function in RELATIONS:
                return style.indicator(self(a), function, self(b)), Level.ATOM
            case Apply(function, args):
                return style.function(function, [self(arg) for arg in args]), Level.ATOM
            case MatrixCall():
                return self._matrix_call(expr)
            case Opaque(label, args):
                label = label or translate("folded")
                texts = [self(arg) for arg in args[:MOST_ARGUMENTS]]
                if len(args) > MOST_ARGUMENTS:
                    texts.append(style.dots)
                return style.function(label, texts), Level.ATOM
            case Delta():
                return self._delta(expr), Level.ATOM
            case Sum():
                return self._sum(expr), Level.OPEN
            case Brace(body, words):
                return style.brace(self(body), words), Level.ATOM
        raise AssertionError(expr)

    def _base(self, expr: Expr) -> str:
        """Print the base of a power. One that has a superscript of its own gets brackets."""
        if isinstance(expr, Ref) and self.style.has_superscript(_resolve_alias(expr)):
            return self.style.brackets(self(expr))
        return self._at_least(Level.ATOM, expr)

    def _matrix_call(self, expr: MatrixCall) -> Text:
        """Print an inverse, a Cholesky factor or an entry of either, or a determinant."""
        style = self.style
        if expr.function == "inv":
            text, level = style.inverse(self._base(expr.matrix), is_transposed=False), Level.POWER
        elif expr.function == "chol":
            text, level = style.function(expr.function, [self(expr.matrix)]), Level.ATOM
        else:
            return style.determinant(expr.function, self._at_least(Level.POWER, expr.matrix)), Level.OPEN
        if not expr.at:
            return text, level
        whole = text if level == Level.ATOM else style.brackets(text)
        return style.entry(whole, [self._index(index, origin=0) for index in expr.at]), Level.ATOM

    def _power(self, expr: Power) -> str:
        """Print a power or a transpose."""
        if expr.exponent is TRANSPOSED and isinstance(expr.base, MatrixCall) and expr.base.function == "inv":
            return self.style.inverse(self._base(expr.base.matrix), is_transposed=True)
        base = self._base(expr.base)
        if expr.exponent is TRANSPOSED:
            return self.style.power(base, self.style.transposed, is_tight=True)
        exponent, level = self._text(expr.exponent)
        return self.style.power(base, exponent, is_tight=level == Level.ATOM)

    def _number(self, value: float) -> Text:
        """Print a number. Its precedence depends on its form: 1+2i is a sum, and 1e-5 a product."""
        text = format_number(value)
        if text.endswith("i"):
            level = Level.SUM
        elif text.startswith("-"):
            level = Level.SIGNED
        elif "e" in text:
            level = Level.PRODUCT
        else:
            level = Level.ATOM
        return self.style.figure(text), level

    def _array_product(self, expr: Chain) -> Text:
        """Print an elementwise product or a matrix product of whole arrays."""
        texts = [self._at_least(Level.PRODUCT if _is_gradient(x) else Level.POWER, x) for x in expr.factors]
        if expr.sign == "⊙":
            return self.style.entrywise.join(texts), Level.OPEN
        has_dots = any(map(_needs_dot, expr.factors)) or any(map(self.style.starts_with_digit, texts[1:]))
        separator = self.style.dot if has_dots else self.style.times
        return separator.join(texts), Level.PRODUCT

    def _product(self, factors: Sequence[Expr], separator: str | None = None) -> Text:
        """Print factors side by side. Without a ``separator``, a dot is put only where it is needed."""
        if len(factors) == 1:
            return self._text(factors[0])
        parts = []
        for i, factor in enumerate(factors):
            text, level = self._text(factor)
            is_last = i == len(factors) - 1  # only there can a Σ do without brackets
            is_inner_product = isinstance(factor, Chain) and factor.sign == "@" and not is_last
            if is_inner_product or level < (Level.OPEN if is_last else Level.PRODUCT):
                text = self.style.brackets(text)
            if i > 0:
                # Without a dot, 2 · 1(t = 30) would read as 21, and x · 1(x > 0) as a variable x1.
                is_figure = isinstance(factor, Number) or self.style.starts_with_digit(text)
                has_dot = is_figure or _needs_dot(factors[i - 1]) or _needs_dot(factor)
                parts.append(separator or (self.style.dot if has_dot else self.style.times))
            parts.append(text)
        return "".join(parts), Level.OPEN if level == Level.OPEN else Level.PRODUCT

    def _quotient(self, factors: Sequence[Expr]) -> Text:
        """Print a general product, with its sign in front and all its divisors in one denominator."""
        coefficient: Scalar = 1
        if isinstance(factors[0], Number):
            coefficient, factors = factors[0].value, factors[1:]
        factors = sorted(factors, key=lambda x: isinstance(x, Sum))  # a Σ needs no brackets if it is last
        top, bottom = _split_coefficient(coefficient)
        divisors = [x for x in map(divisor, factors) if x is not None]
        beside = [x for x in factors if divisor(x) is None]
        if divisors:  # gradients are fractions themselves, and stay beside this one
            top += [x for x in beside if not _is_gradient(x)]
            beside = [x for x in beside if _is_gradient(x)]
            bottom += divisors
        if bottom:
            fraction = self._fraction(top or [ONE], bottom)
            if beside and not self.style.stacks_fractions:
                fraction = self.style.brackets(fraction)
            text, level = self._product([_Written(fraction), *beside])
        else:
            text, level = self._product(top + beside or [ONE])
        if coefficient < 0:
            unsigned = text if level >= Level.OPEN else self.style.brackets(text)
            return self.style.minus + unsigned, Level.SIGNED
        return text, level

    def _fraction(self, top: Sequence[Expr], bottom: Sequence[Expr]) -> str:
        """Print the product of ``top`` over the product of ``bottom``."""
        top_text, top_level = self._product(top)
        bottom_text, bottom_level = self._product(bottom)
        return self.style.fraction(
            top_text, top_level >= Level.PRODUCT, bottom_text, bottom_level >= Level.POWER
        )

    def _ref(self, ref: Ref) -> Text:
        """Print an entry of a symbol or of its gradient, leaving out the indices of axes of size 1."""
        ref = _resolve_alias(ref)
        symbol = ref.symbol
        indices = []
        for axis, index in enumerate(ref.indices):
            if axis in symbol.times:
                indices.append(self._step(index))
            elif symbol.shape[axis] != 1:
                is_whole_axis = index == Span((), stop=symbol.shape[axis])
                indices.append(":" if is_whole_axis else self._index(index, origin=0))
        if ref.grad and symbol.is_state:
            which = symbol if self.notation.states > 1 else None
            return self.style.state_gradient(which, indices), Level.ATOM
        if ref.grad:
            return self._text(TotalDerivative(Ref(symbol, ref.indices)))
        return self.style.symbol(symbol, indices), Level.ATOM

    def _step(self, index: Index) -> str:
        """Print a time index. One with no time letter gets ``t=``, so that no step reads as an entry."""
        text = self._index(index, origin=1)
        has_letter = any(isinstance(term, Counter) and self.letters[term].origin for term, _ in index.terms)
        if has_letter or (index.label and self.notation.has_horizon):
            return text
        return f"{self.style.letter(self.notation.step_letter)}={text}"

    def _index(self, index: Index, origin: int) -> str:
        """Print an index such as ``2k+1``, for an axis whose positions are counted from ``origin``."""
        if isinstance(index, Span):
            return f"{index.offset}:{index.stop}"
        if index.label and self.notation.has_horizon:
            return self.style.letter("T") + index.label.removeprefix("T").replace(" ", "")
        text, offset = "", index.offset + origin
        for term, stride in index.terms:
            if isinstance(term, Lookup):
                name = self(term.ref)
            else:
                name = self.style.letter(self.letters[term].name)
                offset -= stride * self.letters[term].origin
            sign = "+" if stride > 0 else self.style.minus
            text += f"{sign}{abs(stride)}{name}" if abs(stride) > 1 else f"{sign}{name}"
        if offset > 0 and text.startswith(self.style.minus):
            return f"{offset}{text}"  # 3-k reads better than -k+3
        if offset or not text:
            text += ("+" if offset >= 0 else self.style.minus) + str(abs(offset))
        return text.removeprefix("+")

    def _delta(self, equal: Delta) -> str:
        """Print an indicator as Kronecker's δ where that letter is free, and otherwise as ``1(y = k)``."""
        sides = [equal.left, equal.right]
        counters = [term for side in sides for term, _ in side.terms if isinstance(term, Counter)]
        origin = max((self.letters[counter].origin for counter in counters), default=0)
        if not equal.up_to and not equal.left.terms:  # a constant goes on the right
            sides.reverse()
        left, right = (self._index(side, origin) for side in sides)
        if equal.is_kronecker and not self.notation.states:
            return self.style.kronecker(left, right)
        return self.style.indicator(left, "<=" if equal.up_to else "=", right)

    def _sum(self, expr: Sum) -> str:
        """Print a reduction.

        It has limits if it runs over time, or if no axis in its body shows its range.
        """
        outer_letters = self.letters
        letter = self._choose_letter(expr.counter, [expr.body])
        self.letters = outer_letters | {expr.counter: letter}
        body = self._at_least(Level.OPEN, expr.body)
        self.letters = outer_letters
        limits = None
        if letter.origin == 1:
            limits = "1", self._index(Index((), expr.counter.size - 1, "T"), origin=1)
        elif not axes_of(expr.counter, [expr.body]):
            limits = "0", str(expr.counter.size - 1)
        return self.style.reduction(expr.kind, self.style.letter(letter.name), limits, body)


def _resolve_alias(ref: Ref) -> Ref:
    """``ref`` in terms of what its symbol stands for, if anything: a first state becomes ``H[t=0]``."""
    alias = ref.symbol.stands_for
    return ref if alias is None else Ref(alias.symbol, alias.indices + ref.indices, ref.grad)


def _split_coefficient(coefficient: Scalar) -> tuple[list[Expr], list[Expr]]:
    """The factors that a coefficient's absolute value puts above and below the line. A 1 is left out."""
    size = -coefficient if coefficient < 0 else coefficient
    top, bottom = (size.numerator, size.denominator) if isinstance(size, Fraction) else (size, 1)
    return [] if top == 1 else [number(top)], [] if bottom == 1 else [number(bottom)]


def _needs_dot(factor: Expr) -> bool:
    """Whether a factor would run into its neighbour without a dot, as numbers and long names do."""
    base = factor.base if isinstance(factor, Power) else factor
    if isinstance(base, Ref) and not base.grad:
        name = name_parts(base.symbol.name)[0]
        return name not in GREEK and (len(name) > 1 or not name.isascii())
    return isinstance(base, ArrayValue) or (isinstance(base, Number) and base is not factor)


def _is_gradient(expr: Expr) -> bool:
    """Whether ``expr`` is a gradient or a local slope, which are usually printed as fractions."""
    return isinstance(expr, Partial) or (isinstance(expr, Ref) and expr.grad)

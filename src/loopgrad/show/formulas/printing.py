"""Writing expressions out: index letters, signs, fractions and brackets. A style supplies the characters."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from fractions import Fraction

from loopgrad.show.figures import figure, grid
from loopgrad.show.formulas.expressions import (
    TRANSPOSED,
    Add,
    Apply,
    Array,
    Brace,
    Chain,
    Counter,
    Delta,
    Expr,
    Index,
    Lookup,
    Multiply,
    Number,
    Opaque,
    Partial,
    Power,
    Ref,
    Span,
    Sum,
    Symbol,
    Total,
    axes_of,
    divisor,
    factors_of,
    free_counters,
    name_parts,
    number,
    terms_of,
)
from loopgrad.show.formulas.styles import GREEK, RELATIONS, Style

MOST_ARGUMENTS = 6
_SPARE_LETTERS = "jlkimprsuvwabcdefghqxyz"


@dataclass
class Notation:
    output: Symbol
    taken: set[str]
    """The letters that are variables, and so cannot be indices."""
    has_horizon: bool
    """Whether T means the number of steps."""
    states: int
    """With any state, δ is its gradient and not Kronecker's delta."""


class Level(IntEnum):
    """How tightly a piece of text binds."""

    SUM = 0
    SIGNED = 1
    OPEN = 2  # a big sum, which takes in all that is multiplied after it
    PRODUCT = 3
    POWER = 4
    ATOM = 5


Text = tuple[str, Level]


@dataclass(frozen=True)
class _Written(Expr):
    """A fraction that is text already."""

    text: str


class Printer:
    """Writes expressions that belong together, so that a counter has one letter in all of them."""

    def __init__(self, notation: Notation, style: Style, together: Sequence[Expr]) -> None:
        self.notation, self.style = notation, style
        self.letters: dict[Counter, tuple[str, int]] = {}
        """The letter of each counter in scope, and the number that it counts from."""
        for expr in together:
            for part in (expr.bottom, expr.top) if isinstance(expr, Partial) else (expr,):
                for counter in free_counters(part):
                    if counter not in self.letters:
                        self.letters[counter] = self._letter(counter, together)

    def __call__(self, expr: Expr) -> str:
        return self._text(expr)[0]

    def terms(self, expr: Expr) -> list[str]:
        """The terms of ``expr``, each after the first with its sign: the places where a line may break."""
        texts = (
            [self._at_least(Level.SIGNED, term) for term in terms_of(expr)]
            if isinstance(expr, Add)
            else [self(expr)]
        )
        minus = self.style.minus
        return texts[:1] + [
            f"{minus} {x[len(minus) :]}" if x.startswith(minus) else f"+ {x}" for x in texts[1:]
        ]

    def ranges(self, exprs: Sequence[Expr]) -> list[str]:
        """How far each counter runs, where no axis shows it."""
        return [
            f"{letter} = 0, …, {counter.size - 1}"
            for counter, (letter, _) in self.letters.items()
            if not axes_of(counter, exprs)
        ]

    def _letter(self, counter: Counter, exprs: Sequence[Expr]) -> tuple[str, int]:
        whole = axes_of(counter, exprs)
        is_time = any(axis in symbol.times for symbol, axis in whole)
        wanted = "tτsr" if is_time else "".join(s.letters.get(axis, "") for s, axis in whole[:1]) or "k"
        used = self.notation.taken.union(letter for letter, _ in self.letters.values())
        spare = (c + "′" * n for n in range(len(used) + 1) for c in wanted + _SPARE_LETTERS)
        return next(letter for letter in spare if letter not in used), int(is_time)

    def _at_least(self, level: Level, expr: Expr) -> str:
        text, own = self._text(expr)
        return text if own >= level else self.style.brackets(text)

    def _text(self, expr: Expr) -> Text:
        style = self.style
        match expr:
            case Number(Fraction(denominator=1) as value) | Number(float(value)):
                return self._figure(value)
            case Array(value):
                return (
                    self._figure(value.flat[0]) if value.size == 1 else (style.array(grid(value)), Level.ATOM)
                )
            case _Written(text):
                return text, Level.PRODUCT
            case Ref():
                return self._ref(expr)
            case Total(ref):
                return style.derivative("d", style.symbol(self.notation.output, []), self(ref)), Level.PRODUCT
            case Partial(top, bottom):
                return style.derivative("∂", self(top), self(bottom)), Level.PRODUCT
            case Add():
                return " ".join(self.terms(expr)), Level.SUM
            case Chain(factors, "·"):
                return self._product(factors, style.dot)
            case Chain(factors, sign):
                texts = [
                    self._at_least(Level.PRODUCT if _is_gradient(x) else Level.POWER, x) for x in factors
                ]
                if sign == "⊙":
                    return style.entrywise.join(texts), Level.OPEN
                return (style.dot if any(map(_runs_together, factors)) else style.times).join(
                    texts
                ), Level.PRODUCT
            case Power(base, exponent) if divisor(expr) is None:
                has_script = isinstance(base, Ref) and style.has_superscript(self._resolved(base))
                text = style.brackets(self(base)) if has_script else self._at_least(Level.ATOM, base)
                return style.power(text, *self._exponent(exponent)), Level.POWER
            case Multiply() | Power() | Number():
                return self._quotient(factors_of(expr))
            case Apply(function, (a, b)) if function in RELATIONS:
                return style.indicator(self(a), function, self(b)), Level.ATOM
            case Apply(function, args):
                return style.function(function, [self(arg) for arg in args]), Level.ATOM
            case Opaque(label, args):
                more = [style.dots] * (len(args) > MOST_ARGUMENTS)
                return style.function(label, [self(x) for x in args[:MOST_ARGUMENTS]] + more), Level.ATOM
            case Delta():
                return self._delta(expr), Level.ATOM
            case Sum():
                return self._sum(expr), Level.OPEN
            case Brace(body, words):
                return style.brace(self(body), words), Level.ATOM
        raise AssertionError(expr)

    def _exponent(self, exponent: Expr) -> tuple[str, bool]:
        text, level = (self.style.transposed, Level.ATOM) if exponent is TRANSPOSED else self._text(exponent)
        return text, level == Level.ATOM

    def _figure(self, value: object) -> Text:
        text = figure(value)
        level = Level.SIGNED if text[0] == "-" else Level.PRODUCT if "e" in text else Level.ATOM
        return self.style.figure(text), Level.SUM if text[-1] == "i" else level

    def _product(self, factors: Sequence[Expr], between: str | None = None) -> Text:
        if len(factors) == 1:
            return self._text(factors[0])
        parts = []
        for i, factor in enumerate(factors):
            text, level = self._text(factor)
            if level < (Level.OPEN if i == len(factors) - 1 else Level.PRODUCT):
                text = self.style.brackets(text)
            needs_dot = isinstance(factor, Number) or any(map(_runs_together, factors[max(i - 1, 0) : i + 1]))
            parts += [between or (self.style.dot if needs_dot else self.style.times), text]
        return "".join(parts[1:]), Level.OPEN if level == Level.OPEN else Level.PRODUCT

    def _quotient(self, factors: Sequence[Expr]) -> Text:
        """A product, with its sign in front and its divisors under one line."""
        coefficient = factors[0].value if isinstance(factors[0], Number) else 1
        rest = sorted(factors[isinstance(factors[0], Number) :], key=lambda x: isinstance(x, Sum))
        size = abs(coefficient)
        a, b = (size.numerator, size.denominator) if isinstance(size, Fraction) else (size, 1)
        top: list[Expr] = [number(a)] * (a != 1)
        bottom: list[Expr] = [number(b)] * (b != 1)
        divisors = list(filter(None, map(divisor, rest)))
        rest = [x for x in rest if divisor(x) is None]
        if divisors:  # gradients are fractions themselves, and stay beside this one
            top += [x for x in rest if not _is_gradient(x)]
            rest = list(filter(_is_gradient, rest))
        bottom += divisors
        if bottom:
            (over, high), (under, low) = self._product(top or [number(1)]), self._product(bottom)
            fraction = self.style.fraction(over, high >= Level.PRODUCT, under, low >= Level.POWER)
            text, level = self._product([_Written(fraction), *rest])
            if rest and not self.style.stacks_fractions:
                text, level = self._product([_Written(self.style.brackets(fraction)), *rest])
        else:
            text, level = self._product(top + rest or [number(1)])
        if coefficient < 0:
            return self.style.minus + (
                text if level >= Level.OPEN else self.style.brackets(text)
            ), Level.SIGNED
        return text, level

    def _resolved(self, ref: Ref) -> Ref:
        other = ref.symbol.stands_for
        return ref if other is None else Ref(other.symbol, other.indices + ref.indices, ref.grad)

    def _ref(self, ref: Ref) -> Text:
        ref = self._resolved(ref)
        symbol = ref.symbol
        indices = [
            self._index(index, int(axis in symbol.times))
            if index != Span((), stop=symbol.shape[axis])
            else ":"
            for axis, index in enumerate(ref.indices)
            if symbol.shape[axis] != 1 or axis in symbol.times
        ]
        if ref.grad and symbol.is_state:
            return self.style.state_gradient(
                symbol if self.notation.states > 1 else None, indices
            ), Level.ATOM
        if ref.grad:
            return self._text(Total(Ref(symbol, ref.indices)))
        return self.style.symbol(symbol, indices), Level.ATOM

    def _index(self, index: Index, origin: int) -> str:
        if isinstance(index, Span):
            return f"{index.offset}:{index.stop}"
        if index.label and self.notation.has_horizon:
            return self.style.letter("T") + index.label[1:].replace(" ", "")
        text, offset = "", index.offset + origin
        for term, stride in index.terms:
            if isinstance(term, Lookup):
                name = self(term.ref)
            else:
                name, offset = (
                    self.style.letter(self.letters[term][0]),
                    offset - stride * self.letters[term][1],
                )
            text += (
                ("+" if stride > 0 else self.style.minus)
                + (str(abs(stride)) if abs(stride) > 1 else "")
                + name
            )
        if offset > 0 and text.startswith(self.style.minus):
            return f"{offset}{text}"
        if offset or not text:
            text += ("+" if offset >= 0 else self.style.minus) + str(abs(offset))
        return text.removeprefix("+")

    def _delta(self, equal: Delta) -> str:
        sides = [equal.left, equal.right]
        counters = [term for side in sides for term, _ in side.terms if isinstance(term, Counter)]
        origin = max((self.letters[counter][1] for counter in counters), default=0)
        if not equal.up_to and not sides[0].terms:
            sides.reverse()
        left, right = (self._index(side, origin) for side in sides)
        if equal.is_kronecker and not self.notation.states:
            return self.style.kronecker(left, right)
        return self.style.indicator(left, "<=" if equal.up_to else "=", right)

    def _sum(self, expr: Sum) -> str:
        outer = self.letters
        letter, is_time = self._letter(expr.counter, [expr.body])
        self.letters = outer | {expr.counter: (letter, is_time)}
        body = self._at_least(Level.OPEN, expr.body)
        self.letters = outer
        limits = None
        if is_time:
            limits = "1", self._index(Index((), expr.counter.size - 1, "T"), 1)
        elif not axes_of(expr.counter, [expr.body]):
            limits = "0", str(expr.counter.size - 1)
        return self.style.big(expr.kind, self.style.letter(letter), limits, body)


def _runs_together(factor: Expr) -> bool:
    """Whether a factor needs a dot beside it: a figure, or a name of several letters."""
    base = factor.base if isinstance(factor, Power) else factor
    if isinstance(base, Ref) and not base.grad:
        name = name_parts(base.symbol.name)[0]
        return name not in GREEK and (len(name) > 1 or not name.isascii())
    return isinstance(base, Array) or (isinstance(base, Number) and base is not factor)


def _is_gradient(expr: Expr) -> bool:
    return isinstance(expr, Partial) or (isinstance(expr, Ref) and expr.grad)

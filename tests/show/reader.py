"""Reads a printed derivation as a person would, and works out both sides of every equation.

It sees only the LaTeX, the engine's array for each symbol, and from where each axis counts.
"""

import functools
import itertools
import math
import re
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import scipy.special

from loopgrad.show.formulas.styles import LATEX

FUNCTIONS = {
    **{name: f for module in (scipy.special, np) for name, f in vars(module).items() if type(f) is np.ufunc},
    "polygamma": lambda x, n: scipy.special.polygamma(int(n), x),
    "polygamma_difference": lambda a, b, n: (
        scipy.special.polygamma(int(n), a) - scipy.special.polygamma(int(n), a + b)
    ),
    "erfcx_derivative": lambda x, n: {1: 2 * x * scipy.special.erfcx(x) - 2 / np.sqrt(np.pi)}[n],
    "max": lambda *args: functools.reduce(np.maximum, args),
    "min": lambda *args: functools.reduce(np.minimum, args),
    "sigma": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "relu": lambda x: np.maximum(x, 0),
    "stop": lambda x: x,
    "chol": np.linalg.cholesky,
    "tr": np.trace,
    "diag": lambda x: np.diagflat(x) if x.shape[1:] in ((), (1,)) or len(x) == 1 else np.diag(x),
    "tril": lambda x, k=0: np.tril(x, int(k)),
    "triu": np.triu,
    "Phi": lambda x: np.tril(x) - np.diag(np.diag(x)) / 2,
}
RELATIONS = {
    "<": np.less,
    ">": np.greater,
    "=": np.equal,
    r"\le": np.less_equal,
    r"\ge": np.greater_equal,
    r"\ne": np.not_equal,
}
BRACKETS = [
    (r"\left(", r"\right)", lambda x: x),
    ("(", ")", lambda x: x),
    (r"\left|", r"\right|", abs),
    (r"\left\|", r"\right\|", lambda x: np.linalg.norm(np.ravel(x))),
    (r"\left\lfloor", r"\right\rfloor", np.floor),
    (r"\sqrt{", "}", np.sqrt),
]
NUMBER = r"\d+(?:\.\d+)?(?: \\times 10\^\{-?\d+\})?|\\infty|\\mathrm\{NaN\}"
LETTER = r"(?:\\tau |[a-z])'*"
STEP = r"(?:\\tau |t)'*="
MOST_ENTRIES = 40  # of one equation that are worked out


class Unstated(Exception):
    """The form holds an operation or a slope for which the derivation gives no formula."""


class Table:
    """The array behind a symbol. Outside it a gradient is 0 and a value unknown, but for the first state."""

    def __init__(self, array, variable, outside, first=None):
        kept = [k for k, n in enumerate(variable.shape) if n != 1 or k in variable.times]
        self.array = np.asarray(array, float).reshape([variable.shape[k] for k in kept])
        self.origins = [int(k in variable.times) for k in kept]
        self.outside, self.first = outside, first
        own = [n for k, n in enumerate(variable.shape) if k not in variable.times]
        self.is_row = len(own) == 2 and own[0] == 1

    def __getitem__(self, printed):
        at = tuple(i if isinstance(i, slice) else i - origin for i, origin in zip(printed, self.origins))
        if self.origins[:1] == [1] and at and not 0 <= at[0] < len(self.array):
            if not all(isinstance(i, slice) or -n <= i < n for i, n in zip(at[1:], self.array.shape[1:])):
                return np.nan
            if self.first is None or at[0] != self.first[0]:
                return np.full_like(self.array[0][at[1:]], self.outside)
            return np.reshape(self.first[1], self.array.shape[1:])[at[1:]].astype(float)
        return (
            self.array[at]
            if all(isinstance(i, slice) or -n <= i < n for i, n in zip(at, self.array.shape))
            else np.nan
        )


def tables(work):
    """For each symbol as it is printed, its values and its gradients."""
    circuit, found = work._circuit, {}
    for variable in circuit.variables:
        if variable.stands_for:
            continue
        gate, first, first_grad = variable.gate, None, None
        value, grad = variable.cell.whole(gate) if variable.cell else (gate.value, circuit.grad(gate))
        if variable.is_state:
            cell, i = variable.cell, variable.cell.states.index(gate)
            first = cell.first - cell.direction, cell.starts[i].value
            if gate.dtype.kind == "f":
                first_grad = first[0], cell.tap.first_cotangents[i]
            name = LATEX.state_gradient(variable if circuit.notation.states > 1 else None, [])
            found[name] = Table(grad, variable, 0.0, first_grad), None
        found[LATEX.symbol(variable, [])] = Table(value, variable, np.nan, first), Table(grad, variable, 0.0)
    return found


def times(a, b):
    return np.where((a == 0) | (b == 0), 0.0, a * b)[()]  # 0 times anything is 0, as in the engine


def side_by_side(a, b):
    """Two arrays make a product of matrices, in which an array with one axis is a row."""
    if not (np.ndim(a) and np.ndim(b)):
        return times(a, b)
    a, b = np.atleast_2d(a, b)
    assert a.shape[1] == len(b), f"{a.shape} by {b.shape} is not a product"
    product = times(a[:, :, None], b[None]).sum(1)
    return product[0, 0] if product.size == 1 else product


class Reader:
    """Each method reads one construct, and gives a function of the index letters' values."""

    def __init__(self, work):
        self.tables = tables(work)
        self.heads = sorted(self.tables, key=len, reverse=True)
        self.output = LATEX.symbol(work._circuit.output, [])
        self.steps = max((cell.steps for cell in work._circuit.cells), default=None)
        self.cuts = next((cell.cuts for cell in work._circuit.cells if cell.cuts is not None), None)
        self.slopes = {}
        self.columns = False  # until the derivation says so
        self.shape = ()  # of the equation's left side, and so of its arrays of figures and of an I

    def oriented(self, array, is_row=False):
        array = np.squeeze(array)[()]
        if self.columns and array.ndim == 1:
            return array[None] if is_row else array[:, None]
        return array

    def take(self, text):
        self.rest = self.rest.lstrip()
        if found := self.rest.startswith(text.rstrip()):
            self.rest = self.rest[len(text.rstrip()) :]
        return found

    def need(self, text):
        assert self.take(text), f"expected {text} before {self.rest}"

    def match(self, pattern):
        self.rest = self.rest.lstrip()
        if found := re.match(pattern, self.rest):
            self.rest = self.rest[found.end() :]
        return found

    def equation(self, text):
        """Its forms, each with whether it holds rounded figures, and the values that each letter takes."""
        self.rest, self.ranges, forms = text, {}, []
        while not forms or self.take("="):
            self.rounded, self.partials, before = False, [], self.rest.strip()
            form = self.sum()
            lone = (
                self.partials[0]
                if self.partials and self.partials[0][0] == before[: -len(self.rest) or None].strip()
                else None
            )
            forms.append((form, self.rounded, lone))
        for letter, last in re.findall(r"(\w) = 0, \\ldots\{\}, (\d+)", self.rest):
            self.ranges[letter] = range(int(last) + 1)
        assert not self.rest.strip() or self.take(r"\qquad"), f"cannot read {self.rest}"
        return forms, self.ranges

    def sum(self):
        terms = [(-1 if self.take("-") else 1, self.product())]
        while sign := self.match("[-+]"):
            terms.append((int(f"{sign[0]}1"), self.product()))
        return lambda at: sum(sign * term(at) for sign, term in terms)

    def product(self):
        a = self.power()
        if sign := self.match(r"\\cdot|\\,|\\odot"):
            b, f = self.product(), times if sign[0] == r"\odot" else side_by_side
            return lambda at: f(a(at), b(at))
        return a

    def power(self):
        base = self.entry(self.atom())
        if inverse := self.match(r"\^\{-(1|\\top)\}"):
            return lambda at: np.linalg.inv(base(at) if inverse[1] == "1" else base(at).T)
        if self.take(r"^{\top}"):
            return lambda at: np.atleast_2d(base(at)).T
        if self.take("^{"):
            exponent = self.until("}")
            return lambda at: np.float64(base(at)) ** exponent(at)
        return base

    def entry(self, matrix):
        """Indices after a bracket or a function pick an entry of the square matrix that it gives."""
        if not self.rest.startswith("_{"):
            return matrix
        size, known = self.last_table.array.shape[-1], dict(self.ranges)
        index = self.indices(SimpleNamespace(origins=[0, 0], array=np.empty((size, size))))
        self.ranges.update(known)  # a letter may run past the matrix, where an indicator is 0
        return lambda at: matrix(at)[index(at)] if all(0 <= i < size for i in index(at)) else np.nan

    def until(self, end):
        inner = self.sum()
        self.need(end)
        return inner

    def atom(self):
        if number := self.match(NUMBER):
            self.rounded |= "." in number[0]
            value = figure(number[0])
            return lambda at: value
        if matrix := self.match(r"\\begin\{pmatrix\}(.*?)\\end\{pmatrix\}"):
            self.rounded = True
            array = [[figure(x) for x in row.split("&")] for row in matrix[1].split(r"\\")]
            return lambda at: np.reshape(array, self.shape) if self.columns else np.squeeze(array)
        if reference := self.reference():
            self.last_table = reference[1][0]
            return lambda at: self.oriented(reference[1][0][reference[2](at)], reference[1][0].is_row)
        if self.take("I"):
            return lambda at: np.eye(self.shape[-1])
        if self.take(r"\det"):
            square = self.power()
            return lambda at: np.linalg.det(square(at))
        if self.match(r"\\log (?=\\det|\\left\|)"):
            positive = self.atom()
            return lambda at: np.log(positive(at))
        for start, end, f in BRACKETS:
            if self.take(start):
                inner = self.until(end)
                return lambda at, f=f: f(inner(at))
        if self.take(r"\underbrace{"):
            inner = self.until("}")
            self.match(r"_\{\\text\{.*?\}\}")
            return inner
        if delta := self.match(r"\\delta _\{(\w)(\w)\}"):
            return lambda at: float(at[delta[1]] == at[delta[2]])
        if self.take(r"\mathit{kept}"):
            index = self.indices(None)
            return lambda at: float(
                0 < (i := index(at))[0] <= self.steps and not self.cuts[(i[0] - 1, *i[1:])].any()
            )
        if letter := self.match(rf"T|{LETTER}"):  # an index, inside an indicator
            return lambda at: self.steps if letter[0] == "T" else at[letter[0]]
        return self.fraction() or self.indicator() or self.big() or self.function()

    def reference(self):
        self.rest = self.rest.lstrip()
        for head in self.heads:
            indexed = self.tables[head][0].origins
            if not (head == r"\delta " and not indexed and self.rest.startswith(r"\delta _{")) and self.take(
                head
            ):
                return (
                    head,
                    self.tables[head],
                    self.indices(self.tables[head][0]) if indexed else lambda at: (),
                )
        return None

    def indices(self, table):
        found = []
        while self.match("[,;]" if found else r"_\{"):
            is_step = bool(table) and table.origins[len(found)] == 1
            says_step = self.match(STEP) or re.match(r"[^,;}]*?(?<![a-z{])(t|T|\\tau)\b", self.rest)
            assert says_step or not is_step, f"a step reads as an entry before {self.rest}"
            start = self.rest
            found.append(self.index())
            written = start[: len(start) - len(self.rest)]
            if table and re.fullmatch(LETTER, written):
                origin, size = table.origins[len(found) - 1], table.array.shape[len(found) - 1]
                self.ranges[written] = min(
                    self.ranges.get(written, range(10**9)), range(origin, origin + size), key=len
                )
        if found:
            self.need("}")
        return lambda at: tuple(index(at) for index in found)

    def index(self):
        if span := self.match(r"(\d*):(\d*)"):
            return lambda at: slice(*[int(end) if end else None for end in span.groups()])
        terms = []
        while not re.match(r"\s*([,;}=)]|\\le|\\right)", self.rest):
            sign, count = self.match(r"([-+]?)\s*(\d*)").groups()
            alone = count and re.match(r"\s*([-+,;}=)]|\\le|\\right)", self.rest)
            terms.append((int(sign + (count or "1")), (lambda at: 1) if alone else self.atom()))
        # An index that is read from a step past the last is NaN, and so lies outside every table.
        return lambda at: int(np.nan_to_num(sum(count * term(at) for count, term in terms), nan=10**9))

    def fraction(self):
        start = self.rest.strip()
        if self.take(rf"\frac{{\mathrm{{d}}{self.output}}}{{\mathrm{{d}}"):
            _, (_, grads), index = self.reference()
            self.need("}")
            return lambda at: self.oriented(grads[index(at)], grads.is_row)
        if self.take(r"\frac{\partial"):
            top = self.reference()
            self.need(r"}{\partial")
            bottom = self.reference()
            self.need("}")

            def key(at):
                return top[0], top[2](at), bottom[0], bottom[2](at)

            self.partials.append((start[: len(start) - len(self.rest.rstrip())].strip(), key))
            return lambda at: self.slope(key(at))
        if self.take(r"\frac{"):
            a, b = self.until("}{"), self.until("}")
            return lambda at: times(a(at), 1 / np.float64(b(at)))
        return None

    def slope(self, key):
        if key not in self.slopes:
            raise Unstated
        return self.slopes[key]()

    def indicator(self):
        if not self.take(r"\mathbf{1}"):
            return None
        end = r"\right)" if self.take(r"\left(") else self.need("(") or ")"
        side = self.index if re.match(r"[^()]*\d[a-z]", self.rest) else self.sum
        a = side()
        relation = RELATIONS[self.match("|".join(map(re.escape, RELATIONS)))[0]]
        b = side()
        self.need(end)
        return lambda at: 1.0 * relation(np.round(a(at), 12), np.round(b(at), 12))

    def big(self):
        if not (head := self.match(rf"\\(sum|max|min)_\{{({LETTER})(?:=(\d)\}}\^\{{(\w+))?\}}")):
            return None
        kind, letter, first, last = head.groups()
        outer = self.ranges.pop(letter, None)
        body = self.product()
        values = self.ranges.pop(letter, None)
        if first:
            values = range(int(first), int(self.steps if last == "T" else last) + 1)
        self.ranges.update({letter: outer} if outer else {})
        assert values is not None, f"nothing says how far {letter} runs"
        return lambda at: getattr(np, kind)([body(at | {letter: i}) for i in values], axis=0)

    def function(self):
        name = self.match(r"\\text\{(.+?)\}|\\([A-Za-z]+?)(?=\(|\\left)")
        assert name, f"cannot read {self.rest}"
        end = r"\right)" if self.take(r"\left(") else self.need("(") or ")"
        args = []
        while not self.take(end):
            self.take(",")
            args += [] if self.take(r"\ldots") else [self.sum()]

        def apply(at):
            if (f := FUNCTIONS.get((name[1] or name[2]).replace("-", "_"))) is None:
                raise Unstated
            value = np.float64(f(*[arg(at) for arg in args]))
            return self.oriented(value) if name[1] == "diag" else value

        return apply


def figure(text):
    text = text.strip().replace(r" \times 10^{", "e").replace(r"\infty", "inf").replace(r"\mathrm{NaN", "nan")
    return np.float64(text.rstrip("}"))


def equations(latex):
    for block in re.findall(r"\\begin\{align\*\}\n(.*?)\n\\end\{align\*\}", latex, re.S):
        rows = [row.replace(" &", " ", 1).replace(r"\quad{}", "") for row in block.split(" \\\\\n")]
        yield from re.split(r"\n(?! )", "\n".join(rows))


def check(work, latex=None, exact=1e-6, rounded=3e-4):
    """Raises AssertionError at a false equation. Gives the counts of true and of unstated forms."""
    reader, verified, unstated = Reader(work), 0, 0
    latex = latex or work.latex()
    reader.columns = "Vectors are columns" in latex
    for text in equations(latex):
        forms, ranges = reader.equation(text := text.replace("\n", " "))
        places = [dict(zip(ranges, at)) for at in itertools.product(*ranges.values())]
        # An equation that holds a lone slope states it, for later lines to use.
        for (_, _, lone), (form, _, _) in itertools.pairwise(forms):
            reader.slopes.update(
                {lone[1](at): lambda at=at, form=form: form(at) for at in places} if lone else {}
            )
        places = places[:: math.ceil(len(places) / MOST_ENTRIES) | 1] + places[-1:]
        for form, is_rounded, _ in forms[1:]:
            unstated += 1
            with suppress(Unstated), np.errstate(all="ignore"):
                for at in places:
                    left = forms[0][0](at)
                    reader.shape = np.shape(left)
                    right = form(at)
                    limit = (rounded if is_rounded else exact) * (1 + np.max(np.abs(np.nan_to_num(left))))
                    true = np.allclose(right, left, rtol=0, atol=limit, equal_nan=True)
                    assert true, f"{right} is not {left} at {at} in\n{text}"
                verified, unstated = verified + 1, unstated - 1
    return verified, unstated

"""The characters and markup of formulas. ``printing.Printer`` calls a style for each construct.

There are three styles: ``PLAIN`` for terminals, ``MARKED`` for pictures and ``LATEX``. Their methods take
parts that are already printed. Names reach this module as letters, digits and underscores only, so none can
be mistaken for markup.
"""

import re
import unicodedata
from collections.abc import Sequence

from loopgrad.show.formulas.expressions import Ref, Symbol, name_parts

RELATIONS = {"<": "<", "<=": "≤", "=": "=", "!=": "≠", ">=": "≥", ">": ">"}
_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)


def _greek_letter(name: str) -> str:
    case = "CAPITAL" if name.istitle() else "SMALL"
    spelling = name.upper().replace("LAMBDA", "LAMDA")  # as Unicode has it
    return unicodedata.lookup(f"GREEK {case} LETTER {spelling}")


GREEK = {name: _greek_letter(name) for name in _GREEK_NAMES.split()}
"""The variable names that are typeset as Greek letters."""
_GREEK_COMMANDS = {letter: f"\\{name} " for name, letter in GREEK.items()}
_FUNCTION_LETTERS = {"sigmoid": "σ", "Phi": "Φ"}

SUBSCRIPT, SUPERSCRIPT, ITALIC, END = "\x01\x02\x03\x04"
"""The control characters of *marked text*. Each of the first three opens a stretch that an END closes."""


def _is_indexed(symbol: Symbol) -> bool:
    """Whether the entries of ``symbol`` are printed with any index.

    If so, the indices take the subscript, and a tag such as the hh of W_hh has to move up.
    """
    return bool(symbol.times) or any(n != 1 for n in symbol.shape)


def _joined(indices: Sequence[str]) -> str:
    """Indices with commas between them, but a semicolon after a numbered step: ``t=3;0,1``."""
    marks = [";" if re.match(r"[^\[_\x01]*=", index) else "," for index in indices[:-1]]
    return "".join(index + mark for index, mark in zip(indices, [*marks, ""]))


class Style:
    """The plain-text style, which is also the base class of the others."""

    minus, dot, times, dots = "-", " · ", " ", "…"
    entrywise, transposed = " ⊙ ", "ᵀ"
    stacks_fractions = False

    def figure(self, text: str) -> str:
        """A number, given as ``format_number`` writes it."""
        return text.replace("-", self.minus)

    def letter(self, letter: str) -> str:
        """An index letter, which may be followed by primes."""
        return letter

    def symbol(self, symbol: Symbol, indices: Sequence[str]) -> str:
        """A variable with its version and its indices, such as ``h#2[t,k]``."""
        return self.entry(symbol.name + (f"#{symbol.version}" if symbol.version else ""), indices)

    def state_gradient(self, state: Symbol | None, indices: Sequence[str]) -> str:
        """δ, the gradient of a scan's state.

        ``state`` is given only where there are several to tell apart.
        """
        return self.entry("δ" + (f"_{self.symbol(state, [])}" if state else ""), indices)

    def kronecker(self, left: str, right: str) -> str:
        """Kronecker's δ with two printed indices, which is 1 where they are equal."""
        return self.entry("δ", [left, right])

    def entry(self, array: str, indices: Sequence[str]) -> str:
        """A printed array with indices, if there are any."""
        return f"{array}[{_joined(indices)}]" if indices else array

    def starts_with_digit(self, text: str) -> bool:
        """Whether the first thing that a reader sees of printed text is a digit."""
        return text[:1].isdigit()

    def inverse(self, base: str, is_transposed: bool) -> str:
        """The inverse of a matrix, or the transpose of that."""
        return base + ("⁻ᵀ" if is_transposed else "⁻¹")

    def determinant(self, function: str, matrix: str) -> str:
        """A determinant, its sign or its logarithm. ``function`` is that of a ``MatrixCall``."""
        return f"log |det {matrix}|" if function == "log abs det" else f"{function} {matrix}"

    def has_superscript(self, ref: Ref) -> bool:
        """Whether ``ref`` is printed with a superscript, and so needs brackets before an exponent."""
        return False

    def brackets(self, text: str) -> str:
        return f"({text})"

    def fraction(self, top: str, top_is_tight: bool, bottom: str, bottom_is_tight: bool) -> str:
        """``top / bottom``.

        A side is *tight* if it needs no brackets when the fraction is written on one line.
        """
        if top.isdigit() and bottom.isdigit():
            return f"{top}/{bottom}"
        top = top if top_is_tight else self.brackets(top)
        bottom = bottom if bottom_is_tight else self.brackets(bottom)
        return f"{top} / {bottom}"

    def derivative(self, d: str, top: str, bottom: str) -> str:
        """A derivative in Leibniz's notation, where ``d`` is "d" or "∂"."""
        return f"{d}{top}/{d}{bottom}"

    def power(self, base: str, exponent: str, is_tight: bool) -> str:
        """``base`` to a power. ``is_tight`` says that the exponent needs no brackets after a caret."""
        superscripts = {"2": "²", "3": "³", "ᵀ": "ᵀ"}
        if exponent in superscripts:
            return base + superscripts[exponent]
        return f"{base}^{exponent}" if is_tight else f"{base}^({exponent})"

    def function(self, name: str, args: Sequence[str]) -> str:
        """A function call. A few functions, such as abs and sigmoid, have signs of their own."""
        if name in ("abs", "norm"):
            return f"|{args[0]}|" if name == "abs" else f"‖{args[0]}‖"
        return f"{_FUNCTION_LETTERS.get(name, name)}({', '.join(args)})"

    def indicator(self, left: str, relation: str, right: str) -> str:
        return f"1({left} {RELATIONS[relation]} {right})"

    def reduction(self, kind: str, letter: str, limits: tuple[str, str] | None, body: str) -> str:
        """A sum, maximum or minimum over ``letter``, with ``limits`` on it where those are needed."""
        where = f"({letter}=0..{limits[1]})" if limits and limits[0] == "0" else letter
        return f"{'Σ' if kind == 'sum' else kind}_{where} {body}"

    def brace(self, body: str, words: str) -> str:
        """A part of a formula with a caption."""
        return f"[{words}: {body}]"

    def array(self, rows: list[list[str]]) -> str:
        """A vector or a matrix of formatted numbers."""
        texts = [f"({', '.join(row)})" for row in rows]
        return texts[0] if len(rows) == 1 else f"({', '.join(texts)})"


class Typeset(Style):
    """The base class of the styles that have real subscripts and superscripts."""

    def word(self, text: str, italic: bool) -> str:
        """A name, in italics or upright."""
        raise NotImplementedError

    def scripts(self, base: str, upper: str, lower: str) -> str:
        """``base`` with a superscript and a subscript. Either may be empty."""
        raise NotImplementedError

    def has_superscript(self, ref: Ref) -> bool:
        """Whether ``ref`` may be printed with a superscript, and so needs brackets before an exponent.

        A version is a superscript, and so is a tag (the hh of W_hh) when indices take the subscript. A
        gradient always counts.
        """
        symbol = ref.symbol
        return bool(symbol.version or ref.grad or (name_parts(symbol.name)[1] and _is_indexed(symbol)))

    def symbol(self, symbol: Symbol, indices: Sequence[str]) -> str:
        """A variable.

        Its tag, like the hh of W_hh, is a subscript, or a superscript if indices need the room.
        """
        base, tag = name_parts(symbol.name)
        head = self.word(GREEK.get(base, base), italic=True)
        version = f"[{symbol.version}]" if symbol.version else ""
        is_number = tag.isascii() and tag.isdigit()
        if tag and not is_number:
            tag = self.word(tag.replace("_", ","), italic=False)
        if not _is_indexed(symbol):
            return self.scripts(head, version, tag)
        if is_number:
            tag = f"({tag})"  # so that it is not read as an exponent
        return self.scripts(head, tag + version, _joined(indices))

    def state_gradient(self, state: Symbol | None, indices: Sequence[str]) -> str:
        """δ, the gradient of a scan's state. If there are several, ``state`` becomes its superscript."""
        return self.scripts(self.letter("δ"), self.symbol(state, []) if state else "", _joined(indices))

    def entry(self, array: str, indices: Sequence[str]) -> str:
        return self.scripts(array, "", _joined(indices))

    def inverse(self, base: str, is_transposed: bool) -> str:
        return self.scripts(base, self.minus + (self.transposed if is_transposed else "1"), "")

    def kronecker(self, left: str, right: str) -> str:
        return self.scripts(self.letter("δ"), "", left + right)

    def letter(self, letter: str) -> str:
        """An index letter in italics. The primes that may follow it are written as apostrophes."""
        return self.word(letter[0], italic=True) + "'" * (len(letter) - 1)


class Marked(Typeset):
    """The style of pictures: one line of marked text, which ``pictures.lettering`` turns into SVG."""

    minus, transposed = "−", "T"

    def word(self, text: str, italic: bool) -> str:
        wide = any(unicodedata.east_asian_width(c) == "W" for c in text)  # such scripts have no italics
        return f"{ITALIC}{text}{END}" if italic and not wide else text

    def scripts(self, base: str, upper: str, lower: str) -> str:
        """``base`` with a superscript and a subscript, each inside the control characters that mark it."""
        if upper:
            base += f"{SUPERSCRIPT}{upper}{END}"
        if lower:
            base += f"{SUBSCRIPT}{lower}{END}"
        return base

    def power(self, base: str, exponent: str, is_tight: bool) -> str:
        return self.scripts(base, exponent, "")

    def reduction(self, kind: str, letter: str, limits: tuple[str, str] | None, body: str) -> str:
        """A sum, maximum or minimum on one line, with its index as a subscript, such as ``k`` or ``k≤3``."""
        where = f"{letter}≤{limits[1]}" if limits and limits[0] == "0" else letter
        return f"{self.scripts('Σ' if kind == 'sum' else kind, '', where)} {body}"


class Latex(Typeset):
    """LaTeX for amsmath. The page converts it to MathML."""

    dot, times, dots = r" \cdot ", r"\, ", r"\ldots"
    entrywise, transposed = r" \odot ", r"\top"
    stacks_fractions = True
    _COMMANDS = ("exp", "log", "sin", "cos", "tan", "arctan", "sinh", "cosh", "tanh", "max", "min")
    _RELATIONS = RELATIONS | {"<=": r"\le", "!=": r"\ne", ">=": r"\ge"}

    def figure(self, text: str) -> str:
        """A formatted number, with its exponent as a power of ten."""
        text = re.sub(r"e(-?\d+)", r" \\times 10^{\1}", text)
        text = text.replace("infi", "inf i")  # an infinite imaginary part must not become \inftyi
        return text.replace("inf", r"\infty").replace("NaN", r"\mathrm{NaN}")

    def word(self, text: str, italic: bool) -> str:
        """A name. Greek letters become commands, and other scripts are set as text."""
        if text in _GREEK_COMMANDS:
            return _GREEK_COMMANDS[text]
        if not text.isascii():
            return rf"\text{{{text}}}"
        return text if italic and len(text) == 1 else rf"\{'mathit' if italic else 'mathrm'}{{{text}}}"

    def scripts(self, base: str, upper: str, lower: str) -> str:
        if upper:
            base += f"^{{{upper}}}"
        if lower:
            base += f"_{{{lower}}}"
        return base

    def brackets(self, text: str) -> str:
        return rf"\left({text}\right)" if r"\frac" in text or r"\sum" in text else f"({text})"

    def fraction(self, top: str, top_is_tight: bool, bottom: str, bottom_is_tight: bool) -> str:
        return rf"\frac{{{top}}}{{{bottom}}}"

    def derivative(self, d: str, top: str, bottom: str) -> str:
        d = r"\partial " if d == "∂" else r"\mathrm{d}"
        return rf"\frac{{{d}{top}}}{{{d}{bottom}}}"

    def power(self, base: str, exponent: str, is_tight: bool) -> str:
        return self.scripts(base, exponent, "")

    def function(self, name: str, args: Sequence[str]) -> str:
        """A function call, with LaTeX's own command or delimiters where it has them."""
        around = {
            "sqrt": (r"\sqrt{", "}"),
            "abs": (r"\left|", r"\right|"),
            "norm": (r"\left\|", r"\right\|"),
            "floor": (r"\left\lfloor ", r"\right\rfloor "),
        }
        if name in around:
            opening, closing = around[name]
            return opening + args[0] + closing
        if name in self._COMMANDS:
            head = "\\" + name
        elif name in _FUNCTION_LETTERS:
            head = _GREEK_COMMANDS[_FUNCTION_LETTERS[name]].rstrip()
        else:
            head = rf"\text{{{name.replace('_', '-')}}}"
        return head + self.brackets(", ".join(args))

    def starts_with_digit(self, text: str) -> bool:
        return text.removeprefix(r"\mathbf{")[:1].isdigit()

    def determinant(self, function: str, matrix: str) -> str:
        det = rf"\det {matrix}"
        if function == "sign det":
            return self.function("sign", [det])
        if function == "log abs det":
            return r"\log " + self.function("abs", [det])
        return det if function == "det" else rf"\log {det}"

    def indicator(self, left: str, relation: str, right: str) -> str:
        return r"\mathbf{1}" + self.brackets(f"{left} {self._RELATIONS[relation]} {right}")

    def reduction(self, kind: str, letter: str, limits: tuple[str, str] | None, body: str) -> str:
        where = f"_{{{letter}={limits[0]}}}^{{{limits[1]}}}" if limits else f"_{{{letter}}}"
        return f"\\{kind}{where} {body}"

    def brace(self, body: str, words: str) -> str:
        return rf"\underbrace{{{body}}}_{{\text{{{words}}}}}"

    def array(self, rows: list[list[str]]) -> str:
        body = r" \\ ".join(" & ".join(map(self.figure, row)) for row in rows)
        return rf"\begin{{pmatrix}} {body} \end{{pmatrix}}"


PLAIN, MARKED, LATEX = Style(), Marked(), Latex()


def unmarked(text: str) -> str:
    """Marked text without its control characters."""
    return text.translate(dict.fromkeys(map(ord, SUBSCRIPT + SUPERSCRIPT + ITALIC + END)))

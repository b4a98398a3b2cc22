"""The characters of a formula: for terminals, for pictures and for LaTeX.

Names reach this module as letters, digits and underscores only, so none can be read as markup.
"""

import re
import unicodedata
from collections.abc import Sequence

from loopgrad.show.formulas.expressions import Ref, Symbol, name_parts

RELATIONS = {"<": "<", "<=": "≤", "=": "=", "!=": "≠", ">=": "≥", ">": ">"}
_SMALL = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau"
_CAPITAL = "Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
GREEK = {
    name: unicodedata.lookup(f"GREEK {case} LETTER {name.upper().replace('LAMBDA', 'LAMDA')}")
    for case, names in (("SMALL", f"{_SMALL} upsilon phi chi psi omega"), ("CAPITAL", _CAPITAL))
    for name in names.split()
}
_GREEK_COMMANDS = {letter: f"\\{name} " for name, letter in GREEK.items()}

SUBSCRIPT, SUPERSCRIPT, ITALIC, END = "\x01\x02\x03\x04"
"""Marks in the text of pictures. Each of the first three runs to its END."""


def _is_indexed(symbol: Symbol) -> bool:
    return bool(symbol.times) or any(n != 1 for n in symbol.shape)


class Style:
    """Plain text."""

    minus, dot, times, dots = "-", " · ", " ", "…"
    entrywise, transposed = " ⊙ ", "ᵀ"
    stacks_fractions = False

    def figure(self, text: str) -> str:
        return text.replace("-", self.minus)

    def letter(self, letter: str) -> str:
        return letter

    def symbol(self, symbol: Symbol, indices: Sequence[str]) -> str:
        return self._indexed(symbol.name + (f"#{symbol.version}" if symbol.version else ""), indices)

    def state_gradient(self, state: Symbol | None, indices: Sequence[str]) -> str:
        return self._indexed("δ" + (f"_{self.symbol(state, [])}" if state else ""), indices)

    def kronecker(self, left: str, right: str) -> str:
        return self._indexed("δ", [left, right])

    def _indexed(self, head: str, indices: Sequence[str]) -> str:
        return f"{head}[{','.join(indices)}]" if indices else head

    def has_superscript(self, ref: Ref) -> bool:
        return False

    def brackets(self, text: str) -> str:
        return f"({text})"

    def fraction(self, top: str, top_is_tight: bool, bottom: str, bottom_is_tight: bool) -> str:
        if top.isdigit() and bottom.isdigit():
            return f"{top}/{bottom}"
        return f"{top if top_is_tight else f'({top})'} / {bottom if bottom_is_tight else f'({bottom})'}"

    def derivative(self, d: str, top: str, bottom: str) -> str:
        return f"{d}{top}/{d}{bottom}"

    def power(self, base: str, exponent: str, is_tight: bool) -> str:
        return base + (
            {"2": "²", "3": "³", "ᵀ": "ᵀ"}.get(exponent) or (f"^{exponent}" if is_tight else f"^({exponent})")
        )

    def function(self, name: str, args: Sequence[str]) -> str:
        if name in ("abs", "norm"):
            return f"|{args[0]}|" if name == "abs" else f"‖{args[0]}‖"
        return f"{'σ' if name == 'sigmoid' else name}({', '.join(args)})"

    def indicator(self, left: str, relation: str, right: str) -> str:
        return f"1({left} {RELATIONS[relation]} {right})"

    def big(self, kind: str, letter: str, limits: tuple[str, str] | None, body: str) -> str:
        where = f"({letter}=0..{limits[1]})" if limits and limits[0] == "0" else letter
        return f"{'Σ' if kind == 'sum' else kind}_{where} {body}"

    def brace(self, body: str, words: str) -> str:
        return f"[{words}: {body}]"

    def array(self, rows: list[list[str]]) -> str:
        texts = [f"({', '.join(row)})" for row in rows]
        return texts[0] if len(rows) == 1 else f"({', '.join(texts)})"


class Typeset(Style):
    """What the styles with real subscripts share: a tag moves up to make room for indices."""

    def word(self, text: str, italic: bool) -> str:
        raise NotImplementedError

    def scripts(self, base: str, upper: str, lower: str) -> str:
        raise NotImplementedError

    def has_superscript(self, ref: Ref) -> bool:
        symbol = ref.symbol
        return bool(symbol.version or ref.grad or (name_parts(symbol.name)[1] and _is_indexed(symbol)))

    def symbol(self, symbol: Symbol, indices: Sequence[str]) -> str:
        base, tag = name_parts(symbol.name)
        head = self.word(GREEK.get(base, base), italic=True)
        version = f"[{symbol.version}]" if symbol.version else ""
        is_number = tag.isascii() and tag.isdigit()
        mark = tag if is_number or not tag else self.word(tag.replace("_", ","), italic=False)
        if _is_indexed(symbol):
            return self.scripts(head, (f"({tag})" if is_number else mark) + version, ",".join(indices))
        return self.scripts(head, version, mark)

    def state_gradient(self, state: Symbol | None, indices: Sequence[str]) -> str:
        return self.scripts(self.letter("δ"), self.symbol(state, []) if state else "", ",".join(indices))

    def kronecker(self, left: str, right: str) -> str:
        return self.scripts(self.letter("δ"), "", left + right)

    def letter(self, letter: str) -> str:
        return self.word(letter[0], italic=True) + "'" * (len(letter) - 1)


class Marked(Typeset):
    """One line of a picture."""

    minus, transposed = "−", "T"

    def word(self, text: str, italic: bool) -> str:
        wide = any(unicodedata.east_asian_width(c) == "W" for c in text)  # such scripts have no italics
        return f"{ITALIC}{text}{END}" if italic and not wide else text

    def scripts(self, base: str, upper: str, lower: str) -> str:
        return base + f"{SUPERSCRIPT}{upper}{END}" * bool(upper) + f"{SUBSCRIPT}{lower}{END}" * bool(lower)

    def power(self, base: str, exponent: str, is_tight: bool) -> str:
        return self.scripts(base, exponent, "")

    def big(self, kind: str, letter: str, limits: tuple[str, str] | None, body: str) -> str:
        where = f"{letter}≤{limits[1]}" if limits and limits[0] == "0" else letter
        return f"{self.scripts('Σ' if kind == 'sum' else kind, '', where)} {body}"


class Latex(Typeset):
    dot, times, dots = r" \cdot ", r"\, ", r"\ldots"
    entrywise, transposed = r" \odot ", r"\top"
    stacks_fractions = True
    _COMMANDS = ("exp", "log", "sin", "cos", "tan", "arctan", "sinh", "cosh", "tanh", "max", "min")
    _RELATIONS = RELATIONS | {"<=": r"\le", "!=": r"\ne", ">=": r"\ge"}

    def figure(self, text: str) -> str:
        text = re.sub(r"e(-?\d+)", r" \\times 10^{\1}", text)
        return text.replace("infi", "inf i").replace("inf", r"\infty").replace("NaN", r"\mathrm{NaN}")

    def word(self, text: str, italic: bool) -> str:
        if text in _GREEK_COMMANDS:
            return _GREEK_COMMANDS[text]
        if not text.isascii():
            return rf"\text{{{text}}}"
        return text if italic and len(text) == 1 else rf"\{'mathit' if italic else 'mathrm'}{{{text}}}"

    def scripts(self, base: str, upper: str, lower: str) -> str:
        return base + f"^{{{upper}}}" * bool(upper) + f"_{{{lower}}}" * bool(lower)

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
        around = {
            "sqrt": (r"\sqrt{", "}"),
            "abs": (r"\left|", r"\right|"),
            "norm": (r"\left\|", r"\right\|"),
            "floor": (r"\left\lfloor ", r"\right\rfloor "),
        }
        if name in around:
            return args[0].join(around[name])
        if name in self._COMMANDS or name == "sigmoid":
            head = "\\" + name.replace("sigmoid", "sigma")
        else:
            head = rf"\text{{{name.replace('_', '-')}}}"
        return head + self.brackets(", ".join(args))

    def indicator(self, left: str, relation: str, right: str) -> str:
        return r"\mathbf{1}" + self.brackets(f"{left} {self._RELATIONS[relation]} {right}")

    def big(self, kind: str, letter: str, limits: tuple[str, str] | None, body: str) -> str:
        where = f"_{{{letter}={limits[0]}}}^{{{limits[1]}}}" if limits else f"_{{{letter}}}"
        return f"\\{kind}{where} {body}"

    def brace(self, body: str, words: str) -> str:
        return rf"\underbrace{{{body}}}_{{\text{{{words}}}}}"

    def array(self, rows: list[list[str]]) -> str:
        body = r" \\ ".join(" & ".join(map(self.figure, row)) for row in rows)
        return rf"\begin{{pmatrix}} {body} \end{{pmatrix}}"


PLAIN, MARKED, LATEX = Style(), Marked(), Latex()


def unmarked(text: str) -> str:
    return text.translate(dict.fromkeys(map(ord, SUBSCRIPT + SUPERSCRIPT + ITALIC + END)))

"""A derivation as LaTeX."""

import itertools
import unicodedata

from loopgrad.show.derivation.entries import Equation
from loopgrad.show.derivation.writing import Derivation
from loopgrad.show.formulas.styles import LATEX

WIDTH = 70  # characters of a row of mathematics
_ESCAPES = {c: f"\\{c}" for c in "#$%&_{}"} | {c: rf"\char{ord(c)}{{}}" for c in "\\^~"}
_ESCAPES |= {"∂": r"$\partial$", "δ": r"$\delta$", "…": r"\ldots{}", "×": r"$\times$", "\n": " "}
_ESCAPES |= {"⊙": r"$\odot$"}
_ESCAPES |= {c: f"${c}$" for c in "<>|"}


def _escaped(text: str) -> str:
    return "".join(_ESCAPES.get(c, c if c.isprintable() else " ") for c in text)


def body(derivation: Derivation, notes: list[str]) -> str:
    """What goes between ``\\begin{document}`` and its end. It needs amsmath."""
    lines = list(map(_escaped, notes))
    for title, parts in derivation.sections():
        lines += ["", rf"\subsection*{{{title}}}"]
        for are_equations, group in itertools.groupby(parts, lambda part: isinstance(part, Equation)):
            if are_equations:
                rows = [row for equation in group for row in _rows(derivation, equation)]  # type: ignore[arg-type]
                lines += [r"\begin{align*}", " \\\\\n".join(rows), r"\end{align*}"]
            else:
                lines += [derivation.sentence(words, LATEX, _escaped, "${}$".format) for words in group]  # type: ignore[arg-type]
    return "\n".join(lines).strip() + "\n"


def _rows(derivation: Derivation, equation: Equation) -> list[str]:
    left, rows, remark = derivation.rows(equation, LATEX, WIDTH)
    rows[-1] += rf" \qquad \text{{({_escaped(remark)})}}" if remark else ""
    return [f"{left * (i == 0)} &{row.strip()}" for i, row in enumerate(rows)]


def document(text: str) -> str:
    lines = [r"\documentclass[fleqn]{article}", r"\usepackage[margin=2cm]{geometry}", r"\usepackage{amsmath}"]
    lines += [
        r"\allowdisplaybreaks",
        r"\setlength{\jot}{6pt}",
        r"\setlength{\parindent}{0pt}",
        *_other_scripts(text),
    ]
    return "\n".join([*lines, r"\begin{document}", "", text, r"\end{document}", ""])


def _other_scripts(text: str) -> list[str]:
    """pdfLaTeX stops at a letter without a font, so each gets a Latin stand-in, or kotex if that is there."""
    letters = sorted({c for c in text if not c.isascii()})
    korean = [c for c in letters if "HANGUL" in unicodedata.name(c, "")]
    lines = [_stand_in(c) for c in letters if c not in korean]
    if korean:
        lines += [r"\IfFileExists{kotex.sty}{\usepackage{kotex}}{", *map(_stand_in, korean), "}"]
    return [r"\providecommand{\DeclareUnicodeCharacter}[2]{}", *lines] if lines else []


def _stand_in(letter: str) -> str:
    name, bare = unicodedata.name(letter, ""), unicodedata.normalize("NFKD", letter)[0]
    sound = name.rpartition(" ")[2].replace("CJK", "").replace("IDEOGRAPH-", "u") or "?"
    latin = (
        bare if bare.isascii() and bare.isalpha() else sound.title() if letter.isupper() else sound.lower()
    )
    return rf"\DeclareUnicodeCharacter{{{ord(letter):04X}}}{{{latin}}}"

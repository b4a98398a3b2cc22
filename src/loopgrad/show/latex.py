"""Rendering a ``Derivation`` as LaTeX, for ``Work.latex``. The user's text is escaped, so it stays text."""

import itertools
import unicodedata

from loopgrad.show import settings, worksheet
from loopgrad.show.derivation.entries import Equation
from loopgrad.show.derivation.writing import Derivation
from loopgrad.show.figures import BLANK
from loopgrad.show.formulas.styles import LATEX
from loopgrad.show.language import translate

WIDTH = 70  # characters of a row of mathematics
BLANK_WIDTH, BLANKS_ROOM = 5.5, 36  # em: of one blank, and of all those side by side with their gaps
_ESCAPES = {c: f"\\{c}" for c in "#$%&_{}"} | {c: rf"\char{ord(c)}{{}}" for c in "\\^~"}
_ESCAPES |= {"∂": r"$\partial$", "δ": r"$\delta$", "…": r"\ldots{}", "×": r"$\times$", "\n": " "}
_ESCAPES |= {"⊙": r"$\odot$"}
_ESCAPES |= {c: f"${c}$" for c in "<>|"}


def _escaped(text: str) -> str:
    return "".join(_ESCAPES.get(c, c if c.isprintable() else " ") for c in text)


def body(derivation: Derivation, notes: list[str]) -> str:
    """The notes and the derivation, to go inside a document that loads amsmath."""
    lines = list(map(_escaped, notes))
    if settings.current().worksheet:
        name = rf"{_escaped(translate(worksheet.NAME))} \rule[-0.5ex]{{18em}}{{0.4pt}}\par\bigskip"
        lines = [name, _escaped(translate(worksheet.INSTRUCTION)), *lines]
    for title, parts in derivation.sections():
        lines += ["", rf"\subsection*{{{translate(title)}}}"]
        # Consecutive equations share one align* environment, so that their equals signs line up.
        for _, group in itertools.groupby(parts, type):
            rows = []
            for part in group:
                if isinstance(part, Equation):
                    rows += _rows(derivation, part)
                else:
                    lines.append(derivation.sentence(part, LATEX, _escaped, "${}$".format))
            if rows:
                lines += [r"\begin{align*}", " \\\\\n".join(rows), r"\end{align*}"]
    return "\n".join(lines).strip() + "\n"


def _rows(derivation: Derivation, equation: Equation) -> list[str]:
    """An equation as rows of an align* environment."""
    left, rows, remark = derivation.rows(equation, LATEX, WIDTH)
    rows = list(map(_with_lines, rows))
    if remark:
        rows[-1] += rf" \qquad \text{{({_escaped(remark)})}}"
    return [f"{left} &{rows[0].strip()}", *[f" &{row.strip()}" for row in rows[1:]]]


def _with_lines(row: str) -> str:
    """A row in which each blank is a line with room above it for handwriting. Many in a row are shorter."""
    across = max(1, *[line.count(BLANK) for line in row.split(r"\\")])
    width = min(BLANK_WIDTH, BLANKS_ROOM / across - 1)
    return row.replace(BLANK, rf"\rule{{0pt}}{{4ex}}\rule[-0.5ex]{{{width:.1f}em}}{{0.4pt}}")


def document(text: str) -> str:
    """A complete document for pdfLaTeX, with ``text`` as its body."""
    preamble = [
        r"\documentclass[fleqn]{article}",
        r"\usepackage[margin=2cm]{geometry}",
        r"\usepackage{amsmath}",
        r"\allowdisplaybreaks",
        r"\setlength{\jot}{6pt}",
        r"\setlength{\parindent}{0pt}",
        *_declare_non_ascii(text),
    ]
    return "\n".join([*preamble, r"\begin{document}", "", text, r"\end{document}", ""])


def _declare_non_ascii(text: str) -> list[str]:
    """Preamble lines for the non-ASCII letters in ``text``, since pdfLaTeX stops at a letter without a font.

    Each gets a Latin stand-in. Korean uses the kotex package instead: always in a Korean document, and for
    the user's names in any other where it is installed.
    """
    letters = sorted({c for c in text if not c.isascii()})
    korean = [c for c in letters if "HANGUL" in unicodedata.name(c, "")]
    lines = [_stand_in(c) for c in letters if c not in korean]
    if settings.current().language == "ko":
        lines.append(r"\usepackage{kotex}")
    elif korean:
        lines += [r"\IfFileExists{kotex.sty}{\usepackage{kotex}}{", *map(_stand_in, korean), "}"]
    return [r"\providecommand{\DeclareUnicodeCharacter}[2]{}", *lines] if lines else []


def _stand_in(letter: str) -> str:
    """A declaration that spells ``letter`` in Latin: without its accent, or as its Unicode name ends."""
    unaccented = unicodedata.normalize("NFKD", letter)[0]
    if unaccented.isascii() and unaccented.isalpha():
        latin = unaccented
    else:
        last_word = unicodedata.name(letter, "").rpartition(" ")[2]  # HANGUL SYLLABLE GA gives GA
        sound = last_word.replace("CJK", "").replace("IDEOGRAPH-", "u") or "?"
        latin = sound.title() if letter.isupper() else sound.lower()
    return rf"\DeclareUnicodeCharacter{{{ord(letter):04X}}}{{{latin}}}"

"""One HTML page that steps through the forward and the backward pass. It needs no network."""

import base64
import re
from html import escape
from importlib import resources
from string import Template

from loopgrad.extras import require
from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.derivation.entries import Entry, Equation
from loopgrad.show.derivation.writing import Derivation, Part
from loopgrad.show.formulas.styles import LATEX
from loopgrad.show.pictures.circuits import MOST_UNROLLED, draw
from loopgrad.show.pictures.neurons import draw_neurons, has_layers
from loopgrad.show.pictures.svg import svg

WIDTH = 52  # characters of a row of mathematics
PANE = (720, 860)
_SIGN = re.compile("((?:&#x00028;|&#x0003D;)</mo>)<mo>&#x02212;</mo>")  # a minus after ( or =
_BRACE = re.compile("<mo[^>]*>&#x0?23DF;</mo>")
_STILL_STYLE = """<style>
.loopgrad .equation { display: grid; grid-template-columns: max-content auto; align-items: baseline;
  gap: .4em 0; margin: .6em 1em; }
.loopgrad .equation > div { grid-column: 2; }
.loopgrad munder:has(> .brace) { padding-bottom: 4px; border-bottom: 1.5px solid; }
</style>"""


def _file(name: str) -> bytes:
    return resources.files(__name__).joinpath(name).read_bytes()


def _math(latex: str, display: bool = False) -> str:
    """MathML, less what browsers get wrong: bold, a sign in the middle of a row, and long braces."""
    latex = latex.replace(r"\mathbf{1}", "\\text{\N{MATHEMATICAL BOLD DIGIT ONE}}").replace(
        r"\mathrm{d}", r"\text{d}"
    )
    math = require("latex2mathml.converter", "explain").convert(latex, display="block")
    math = _SIGN.sub(r'\1<mo form="prefix">&#x02212;</mo>', math)
    math = math.replace("<mo>&#x0003D;", '<mo lspace="0.28em" rspace="0.28em">&#x0003D;')
    math = _BRACE.sub('<mspace class="brace"/>', math)
    return math.replace('display="block"', f'displaystyle="{str(display).lower()}"', 1)


def _part(derivation: Derivation, part: Part) -> str:
    if not isinstance(part, Equation):
        return f"<p>{derivation.sentence(part, LATEX, escape, _math)}</p>"
    left, rows, remark = derivation.rows(part, LATEX, WIDTH)
    cells = [_math(f"{{}}{row}", True) for row in rows]
    cells[-1] += f" <small>({escape(remark)})</small>" if remark else ""
    right = "".join(f"<div>{cell}</div>" for cell in cells)
    return f'<div class="equation"><span>{_math(left, True)}</span>{right}</div>'


def mathematics(derivation: Derivation) -> str:
    """The whole derivation, standing still."""
    sections = [
        f"<h4>{title}</h4>" + "".join(_part(derivation, part) for part in parts)
        for title, parts in derivation.sections()
    ]
    return f'{_STILL_STYLE}<div class="loopgrad">{"".join(sections)}</div>'


def _entry(derivation: Derivation, entry: Entry, phase: str) -> str:
    parts = [_part(derivation, part) for part in entry.parts]
    for t, equations in entry.moments.items():
        numbers = "".join(_part(derivation, equation) for equation in equations)
        parts.append(f'<div class="moment" data-step="{t + 1}">{numbers}</div>')
    position = derivation.circuit.variables.index(entry.variable)
    return (
        f'<section class="entry" data-phase="{phase}" data-variable="{position}">{"".join(parts)}</section>'
    )


def page(
    circuit: Circuit, derivation: Derivation, title: str, notes: list[str], view: str, step: int | None
) -> str:
    """``view`` is the picture that shows first, and ``step`` the step whose numbers do."""
    drawings = {"circuit": draw(circuit)}
    if view == "unrolled" or 0 < max((cell.steps for cell in circuit.cells), default=0) <= MOST_UNROLLED:
        drawings["unrolled"] = draw(circuit, unroll=True)
    if view == "neurons" or has_layers(circuit):
        drawings["neurons"] = draw_neurons(circuit)
    steps = sorted({t + 1 for cell in circuit.cells for t in cell.shown})
    if step is None and circuit.cells:
        step = circuit.cells[0].typical + 1
    elif step is not None and step not in steps:
        raise ValueError(f"a page shows the steps {steps}, and not step {step}; a picture can show any")

    def choice(name: str, label: str, options: list[str] | list[int], chosen: object) -> str:
        items = "".join(f"<option{' selected' * (option == chosen)}>{option}</option>" for option in options)
        return f'<label{" hidden" * (len(options) < 2)}>{label} <select id="{name}">{items}</select></label>'

    given = "".join(_part(derivation, equation) for equation in derivation.given)
    return Template(_file("page.html").decode()).substitute(
        title=escape(title),
        font=base64.b64encode(_file("math.woff2")).decode(),
        style=_file("page.css").decode(),
        script=_file("page.js").decode(),
        choices=choice("step", "Time step", steps, step) + choice("view", "Picture", list(drawings), view),
        pictures="".join(
            f'<div data-view="{name}">{svg(x, True, PANE)}</div>' for name, x in drawings.items()
        ),
        notes="".join(f'<p class="note">{escape(note)}</p>' for note in notes),
        given=f'<section class="entry" data-phase="given" data-variable="">{given}</section>',
        forward="".join(_entry(derivation, entry, "forward") for entry in derivation.forward),
        conventions="".join(_part(derivation, words) for words in derivation.conventions),
        backward="".join(_entry(derivation, entry, "backward") for entry in derivation.backward),
    )

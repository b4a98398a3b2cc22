"""One HTML page that steps through the forward and the backward pass. It needs no network."""

import base64
import functools
import math
import re
from html import escape
from importlib import resources
from string import Template

from loopgrad.runtime.extras import require
from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.derivation.entries import Entry, Equation
from loopgrad.show.derivation.writing import Derivation, Part
from loopgrad.show.formulas.styles import LATEX
from loopgrad.show.pictures import lettering
from loopgrad.show.pictures.cells import closed, is_crowded
from loopgrad.show.pictures.circuits import MOST_UNROLLED, draw
from loopgrad.show.pictures.neurons import draw_neurons, has_layers
from loopgrad.show.pictures.svg import Picture

WIDTH = 52  # characters of a row of mathematics
PANE = (760, 650)  # of the picture, on a small laptop
MOST_WHOLE = 60  # boxes, past which no drawing fits the pane
_THRIFT = [(math.inf, "LR"), (math.inf, "TB"), (13, "LR"), (13, "TB"), (0, "LR"), (0, "TB")]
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


@functools.lru_cache(1024)
def _math(latex: str, display: bool = False) -> str:
    """MathML, less what browsers get wrong: bold, a sign in the middle of a row, ⊙ and long braces."""
    latex = latex.replace(r"\mathbf{1}", "\\text{\N{MATHEMATICAL BOLD DIGIT ONE}}").replace(
        r"\mathrm{d}", r"\text{d}"
    )
    markup = require("latex2mathml.converter", "explain").convert(latex, display="block")
    markup = _SIGN.sub(r'\1<mo form="prefix">&#x02212;</mo>', markup)
    markup = markup.replace("<mo>&#x0003D;", '<mo lspace="0.28em" rspace="0.28em">&#x0003D;')
    markup = markup.replace("<mo>&#x02299;", '<mo largeop="false">&#x02299;')
    markup = _BRACE.sub('<mspace class="brace"/>', markup)
    return markup.replace('display="block"', f'displaystyle="{str(display).lower()}"', 1)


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


def _entry(derivation: Derivation, entry: Entry) -> str:
    parts = [_part(derivation, part) for part in entry.parts]
    for t, equations in entry.moments.items():
        numbers = "".join(_part(derivation, equation) for equation in equations)
        parts.append(f'<div class="moment" data-step="{t + 1}">{numbers}</div>')
    return "".join(parts)


def _either(matrix: str, indices: str, attributes: str = "") -> str:
    """Both notations, of which the style sheet shows one."""
    forms = {"": matrix} if matrix == indices else {"matrix": matrix, "indices": indices}
    return "".join(f'<div class="{name}"{attributes}>{form}</div>' for name, form in forms.items())


def _cell(circuit: Circuit, matrix: bool) -> str:
    """With as many formulas as let it be read whole; with all of them if nothing does."""
    drawing = draw(circuit, matrix=matrix)
    for longest, way in _THRIFT if len(drawing.boxes) <= MOST_WHOLE else ():
        if (picture := Picture(closed(drawing, longest=longest, ways=(way,)), PANE, live=True)).fits:
            return str(picture)
    return str(Picture(closed(drawing), live=True))


def page(
    circuit: Circuit, derivation: Derivation, title: str, notes: list[str], view: str, step: int | None
) -> str:
    """``view`` is the picture that shows first, and ``step`` the step whose numbers do."""
    both, crowded = (Derivation(circuit, matrix=True), derivation), is_crowded(circuit)
    drawings = {"circuit": draw(circuit)}
    if view == "unrolled" or 0 < max((cell.steps for cell in circuit.cells), default=0) <= MOST_UNROLLED:
        drawings["unrolled"] = draw(circuit, unroll=True)
    if view == "neurons" or has_layers(circuit):
        drawings["neurons"] = draw_neurons(circuit)
    forms = {"cell": [_cell(circuit, True), _cell(circuit, False)]} if crowded else {}
    forms |= {name: [str(Picture(drawing, PANE, live=True))] * 2 for name, drawing in drawings.items()}
    view = "cell" if crowded and view == "circuit" else view
    steps = sorted({t + 1 for cell in circuit.cells for t in cell.shown})
    if step is None and circuit.cells:
        step = circuit.cells[0].typical + 1
    elif step is not None and step not in steps:
        raise ValueError(f"a page shows the steps {steps}, and not step {step}; a picture can show any")

    def choice(name: str, label: str, options: list[str] | list[int], chosen: object) -> str:
        items = "".join(f"<option{' selected' * (option == chosen)}>{option}</option>" for option in options)
        menu = f'<select id="{name}" autocomplete="off">{items}</select>'
        return f"<label{' hidden' * (len(options) < 2)}>{label} {menu}</label>"

    def section(phase: str, position: int | str, content: str) -> str:
        return f'<section class="entry" data-phase="{phase}" data-variable="{position}">{content}</section>'

    def entries(phase: str) -> str:
        pairs = zip(*[getattr(each, phase) for each in both])
        return "".join(
            section(phase, circuit.variables.index(pair[0].variable), _either(*map(_entry, both, pair)))
            for pair in pairs
        )

    def parts(name: str) -> str:
        return _either(*["".join(_part(each, part) for part in getattr(each, name)) for each in both])

    content = {
        "pictures": "".join(_either(a, b, f' data-view="{name}"') for name, (a, b) in forms.items()),
        "notes": "".join(f'<p class="note">{escape(note)}</p>' for note in notes),
        "given": section("given", "", parts("given")),
        "forward": entries("forward"),
        "conventions": parts("conventions"),
        "backward": entries("backward"),
    }
    is_alike = 'class="matrix"' not in content["forward"] + content["backward"]
    switch = f'<input type="checkbox" id="indices" autocomplete="off"{" checked" * (not crowded)}>'
    choices = choice("step", "Time step", steps, step) + choice("view", "Picture", list(forms), view)
    return Template(_file("page.html").decode()).substitute(
        content,
        title=escape(title),
        font=base64.b64encode(_file("math.woff2")).decode(),
        style=lettering.style("".join(content.values())) + _file("page.css").decode(),
        script=_file("page.js").decode(),
        choices=f"{choices}<label{' hidden' * is_alike}>{switch} Index notation</label>",
    )

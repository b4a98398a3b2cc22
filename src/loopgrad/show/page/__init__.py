"""The HTML page that steps through the forward and the backward pass, for ``Work.html``.

It fills the template ``page.html`` with the pictures as SVG and the derivation as MathML, each both in matrix
form and in index notation, and with the numbers of every step that is shown. ``page.js`` only chooses what is
visible. Fonts, style and script are embedded, so the page needs no network.
"""

import base64
import functools
import math
import re
from collections.abc import Sequence
from html import escape
from importlib import resources
from string import Template

from loopgrad.runtime.extras import require
from loopgrad.show import notebook, settings, worksheet
from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.derivation.entries import Entry, Equation, Part
from loopgrad.show.derivation.writing import MOST_STEPS_IN_PRINT, Derivation
from loopgrad.show.figures import BLANK
from loopgrad.show.formulas.printing import Printer
from loopgrad.show.formulas.styles import LATEX
from loopgrad.show.language import message, translate
from loopgrad.show.pictures import lettering
from loopgrad.show.pictures.cells import compact, is_crowded
from loopgrad.show.pictures.circuits import MOST_UNROLLED, draw
from loopgrad.show.pictures.neurons import draw_neurons, has_layers
from loopgrad.show.pictures.svg import Picture
from loopgrad.show.pictures.wording import cell_kind

PANE = (760, 650)  # pixels that the picture has on a small laptop
MOST_WHOLE = 60  # boxes, past which no drawing fits the pane
# The layouts to try for a compact cell, best first: the widest formula in a box, in em, and a direction.
_CELL_LAYOUTS = [(math.inf, "LR"), (math.inf, "TB"), (13, "LR"), (13, "TB"), (0, "LR"), (0, "TB")]
_VIEWS = {
    "cell": message("cell"),
    "circuit": message("circuit"),
    "unrolled": message("unrolled"),
    "neurons": message("neurons"),
}
"""The words for each picture in the menu."""
_MESSAGE = re.compile(r"\{\{(.+?)\}\}")  # words in page.html, which are translated
_WITH_PARTICLE = re.compile("<math(?:(?!</math>).)*</math>[가-힣]+")  # no line may begin with the particle
_SIGN = re.compile("((?:&#x00028;|&#x0003D;)</mo>)<mo>&#x02212;</mo>")  # a minus after ( or =
_STEP = re.compile("((?:</mi>|</mrow>)<mrow><mi>t</mi>)<mo>&#x0003D;")  # a subscript that begins with t=
_TRANSPOSE = re.compile("(<mo>&#x02212;</mo>)?<mo>&#x022A4;")
_BRACE = re.compile("<mo[^>]*>&#x0?23DF;</mo>")
_BLANK_LINE = '<mspace class="blank" width="5.2em" height="1.4em" depth="0.2em"/>'
_BLANK = "\N{WHITE SQUARE}"  # stands for a blank while LaTeX is converted


def _resource(name: str) -> bytes:
    """The content of a file that ships in this package: the page's template, style sheet, script or font."""
    return resources.files(__name__).joinpath(name).read_bytes()


@functools.lru_cache(1024)
def _mathml(latex: str, display: bool = False) -> str:
    """Convert LaTeX to inline MathML, working round what browsers get wrong.

    They ignore bold, space a leading minus like a subtraction and ⊤ like an operator, enlarge ⊙, and do not
    stretch long braces.
    """
    latex = latex.replace(r"\mathbf{1}", "\\text{\N{MATHEMATICAL BOLD DIGIT ONE}}")
    latex = latex.replace(r"\mathrm{d}", r"\text{d}")
    latex = latex.replace(BLANK, rf"\text{{{_BLANK}}}")
    markup = require("latex2mathml.converter", "explain").convert(latex, display="block")
    markup = _SIGN.sub(r'\1<mo form="prefix">&#x02212;</mo>', markup)
    markup = _STEP.sub(r'\1<mo lspace="0" rspace="0">&#x0003D;', markup)
    markup = markup.replace("<mo>&#x0003D;", '<mo lspace="0.28em" rspace="0.28em">&#x0003D;')
    markup = _TRANSPOSE.sub(lambda found: found[0].replace("<mo>", '<mo lspace="0" rspace="0">'), markup)
    markup = markup.replace("<mo>&#x02299;", '<mo largeop="false">&#x02299;')
    markup = markup.replace(f"<mtext>{_BLANK}</mtext>", _BLANK_LINE)
    markup = _BRACE.sub('<mspace class="brace"/>', markup)  # the style sheet draws a border in its place
    return markup.replace('display="block"', f'displaystyle="{str(display).lower()}"', 1)


def _part_html(derivation: Derivation, part: Part) -> str:
    """A sentence as a paragraph, or an equation as its left side and its forms.

    Each term of a form is a formula of its own, so that the browser can break lines to suit its width.
    """
    if not isinstance(part, Equation):
        sentence = derivation.sentence(part, LATEX, escape, _mathml)
        return "<p>" + _WITH_PARTICLE.sub(r'<span class="unbroken">\g<0></span>', sentence) + "</p>"
    left, _, remark = derivation.rows(part, LATEX, math.inf)
    printer = Printer(derivation.circuit.notation, LATEX, part.forms)
    forms = []
    for form in part.forms[1:]:
        first, *others = printer.terms(form)
        terms = "".join(_term_html(f"{{}} {term}") for term in [f"= {first}", *others])
        forms.append(f'<span class="form">{terms}</span>')
    if remark:
        forms.append(f"<small>({escape(remark)})</small>")
    return f'<div class="equation">{_term_html(left)}<div>{"".join(forms)}</div></div>'


def _term_html(latex: str) -> str:
    return f'<span class="term">{_mathml(latex, display=True)}</span>'


def _entry_html(derivation: Derivation, entry: Entry) -> str:
    """An entry's sentences and equations, and its numbers at each step, of which the script shows one."""
    parts = [_part_html(derivation, part) for part in entry.parts]
    kind = "moment printed" if len(entry.numbers_at) <= MOST_STEPS_IN_PRINT else "moment"
    for t, equations in entry.numbers_at.items():
        numbers = "".join(_part_html(derivation, equation) for equation in equations)
        parts.append(f'<div class="{kind}" data-step="{t + 1}">{numbers}</div>')
    return "".join(parts)


def _both_notations(matrix: str, indices: str, attributes: str = "") -> str:
    """The HTML for matrix form and for index notation, of which the style sheet shows one; once if equal."""
    forms = {"": matrix} if matrix == indices else {"matrix": matrix, "indices": indices}
    return "".join(f'<div class="{name}"{attributes}>{form}</div>' for name, form in forms.items())


def _compact_picture(circuit: Circuit, matrix: bool) -> str:
    """The compact picture, with as many formulas as still let it be read whole; with all if it never fits."""
    drawing = draw(circuit, matrix=matrix)
    if len(drawing.boxes) <= MOST_WHOLE:
        for longest, way in _CELL_LAYOUTS:
            picture = Picture(compact(circuit, drawing, longest=longest, ways=(way,)), PANE, live=True)
            if picture.fits:
                return str(picture)
    return str(Picture(compact(circuit, drawing), live=True))


def _pictures(circuit: Circuit, view: str) -> dict[str, str]:
    """The HTML of each picture that applies, by its name in the menu. It is an error if ``view`` does not."""
    drawings = {"circuit": draw(circuit)}
    if view == "unrolled" or 0 < max((cell.steps for cell in circuit.cells), default=0) <= MOST_UNROLLED:
        drawings["unrolled"] = draw(circuit, unroll=True)
    if view == "neurons" or has_layers(circuit):
        drawings["neurons"] = draw_neurons(circuit)
    pictures = {}
    if is_crowded(circuit):
        matrix, indices = _compact_picture(circuit, matrix=True), _compact_picture(circuit, matrix=False)
        pictures["cell"] = _both_notations(matrix, indices, ' data-view="cell"')
    for name, drawing in drawings.items():
        svg = str(Picture(drawing, PANE, live=True))
        pictures[name] = _both_notations(svg, svg, f' data-view="{name}"')
    return pictures


def _derivation_html(matrix: Derivation, indices: Derivation) -> dict[str, str]:
    """The template's fields that hold the derivation, given that in both notations."""

    def parts(in_matrix: Sequence[Part], in_indices: Sequence[Part]) -> str:
        return _both_notations(
            "".join(_part_html(matrix, part) for part in in_matrix),
            "".join(_part_html(indices, part) for part in in_indices),
        )

    def entries(phase: str, status: str, in_matrix: list[Entry], in_indices: list[Entry]) -> str:
        sections = []
        for position, (a, b) in enumerate(zip(in_matrix, in_indices), 1):
            content = _both_notations(_entry_html(matrix, a), _entry_html(indices, b))
            variable = indices.circuit.variables.index(a.variable)
            count = translate(status, position=position, count=len(in_matrix))
            sections.append(_section(phase, variable, count, content))
        return "".join(sections)

    return {
        "given": _section("given", "", translate("The inputs"), parts(matrix.given, indices.given)),
        "forward": entries(
            "forward", message("Forward, {position} of {count}"), matrix.forward, indices.forward
        ),
        "conventions": parts(matrix.conventions, indices.conventions),
        "backward": entries(
            "backward", message("Backward, {position} of {count}"), matrix.backward, indices.backward
        ),
    }


def _section(phase: str, variable: int | str, status: str, content: str) -> str:
    """One stop of the stepper. ``variable`` is the position by which the script finds the matching boxes."""
    data = f'data-phase="{phase}" data-variable="{variable}" data-status="{escape(status)}"'
    return f'<section class="entry" {data}>{content}</section>'


def _menu(name: str, label: str, options: dict[str, str], chosen: str) -> str:
    """A labelled drop-down menu with a text for each value. It is hidden if it offers no choice."""
    items = "".join(
        f'<option value="{value}"{" selected" if value == chosen else ""}>{text}</option>'
        for value, text in options.items()
    )
    hidden = " hidden" if len(options) < 2 else ""
    return f'<label{hidden}>{label} <select id="{name}" autocomplete="off">{items}</select></label>'


def _notation_switch(is_checked: bool, is_needed: bool) -> str:
    """The checkbox that switches from matrix form to index notation."""
    checked, hidden = " checked" if is_checked else "", "" if is_needed else " hidden"
    checkbox = f'<input type="checkbox" id="indices" autocomplete="off"{checked}>'
    return f"<label{hidden}>{checkbox} {translate('Index notation')}</label>"


def _heading(circuit: Circuit, title: str) -> str:
    """The page's title, with the kinds of the cells that it shows, such as "(LSTM)"."""
    kinds = dict.fromkeys(filter(None, (cell_kind(circuit, cell) for cell in circuit.cells)))
    return f"{title} ({', '.join(kinds)})" if kinds else title


def _worksheet_heading() -> str:
    """The line for a student's name, and what to do. Empty unless the page is a worksheet."""
    if not settings.current().worksheet:
        return ""
    name = f'<p id="name">{escape(translate(worksheet.NAME))}</p>'
    return f'<div id="worksheet">{name}<p>{escape(translate(worksheet.INSTRUCTION))}</p></div>'


def page(circuit: Circuit, title: str, notes: list[str], view: str, step: int | None) -> str:
    """The whole page. It opens with the picture ``view`` and the numbers of ``step``, counted from 1."""
    pictures = _pictures(circuit, view)
    if view == "circuit" and "cell" in pictures:
        view = "cell"
    steps = sorted({t + 1 for cell in circuit.cells for t in cell.shown})
    if step is None and circuit.cells:
        step = circuit.cells[0].typical + 1
    elif step is not None and step not in steps:
        raise ValueError(f"a page shows the steps {steps}, and not step {step}; a picture can show any")

    content = {
        "pictures": "".join(pictures.values()),
        "notes": "".join(f'<p class="note">{escape(note)}</p>' for note in notes),
        **_derivation_html(worksheet.derive(circuit, matrix=True), worksheet.derive(circuit)),
    }
    notations_differ = 'class="matrix"' in content["forward"] + content["backward"]
    choices = [
        _menu("step", translate("Time step"), {str(t): str(t) for t in steps}, str(step)),
        _menu("view", translate("Picture"), {name: translate(_VIEWS[name]) for name in pictures}, view),
        _notation_switch(is_checked=not is_crowded(circuit), is_needed=notations_differ),
    ]
    title = _heading(circuit, title)
    template = _MESSAGE.sub(lambda found: escape(translate(found[1])), _resource("page.html").decode())
    body = Template(template).substitute(
        content, title=escape(title), choices="".join(choices), worksheet=_worksheet_heading()
    )
    font = base64.b64encode(_resource("math.woff2")).decode()
    fonts = f'@font-face{{font-family:"Page Math";src:url(data:font/woff2;base64,{font}) format("woff2")}}'
    fonts += lettering.style("".join(content.values()))
    return notebook.document(
        title, body, _resource("page.css").decode(), _resource("page.js").decode(), fonts
    )

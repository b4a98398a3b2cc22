"""Each catalogue agrees with the templates in the source, and the mechanism treats fields as text."""

import re
from string import Formatter

import pytest

from loopgrad.show.formulas.styles import MARKED
from loopgrad.show.language import catalogue, columns, translate, wrap
from loopgrad.show.settings import LANGUAGES, Settings, presenting
from tests.show.language.templates import constants_in, marked_in, templates, uses

KOREAN = Settings(language="ko")
each_catalogue = pytest.mark.parametrize("language", sorted(LANGUAGES.keys() - {"en"}))


def fields(template):
    """The name, format and conversion of each field."""
    return {tuple(field) for _, *field in Formatter().parse(template) if field[0] is not None}


@each_catalogue
def test_a_catalogue_has_every_template_and_no_other(language):
    assert sorted(templates() - catalogue(language).keys()) == [], "these need a translation"
    assert sorted(catalogue(language).keys() - templates()) == [], "the source no longer has these"


@each_catalogue
def test_a_translation_has_the_fields_of_its_template(language):
    for english, translation in catalogue(language).items():
        assert fields(translation) == fields(english), english
        assert all(name.isidentifier() and not conversion for name, _, conversion in fields(english)), english


def test_each_call_fills_the_fields_of_its_template():
    for template, given in uses():
        assert given is None or given == {name for name, _, _ in fields(template)}, template


def test_templates_are_found_and_sentences_in_pieces_are_refused():
    source = "translate('A {x}.', x=1); message('B'); Words('C'); other('D'); translate(variable)"
    assert list(marked_in(source)) == [("A {x}.", {"x"}), ("B", None), ("C", set())]
    assert list(constants_in("'''Doc.'''\nA = Pair('a', 'b')\nB = {'key': 'c'}")) == ["a", "b", "c"]
    with pytest.raises(AssertionError):
        list(marked_in("translate(f'A {x}.')"))


def test_the_korean_has_no_english_and_no_fixed_particle_after_a_name():
    code = {"NaN", "tanh", "float", "truncate", "flow", "values", "Esc", "iy"}
    for translation in catalogue("ko").values():
        words = "".join(text + " " for text, *_ in Formatter().parse(translation))
        assert set(re.findall("[A-Za-z]{2,}", words)) <= code, translation
        assert not re.search(r"\}(은|는|이|가|을|를|과|와|로|으로)([ ,.]|$)", translation), translation
        assert not re.search("(니다|세요|어요|아요)", translation), translation


@pytest.mark.parametrize(
    ("particles", "names"),
    [
        ("을 으로", ["m", "n", "h0", "W3", "x[6]", "20", "x²", "ε", "NaN", "hidden", "step", "out", "입력"]),
        ("을 로", ["L", "r", "h[t-1]", "x₁", "0.27", "1e-08", "dr", "scale", "total", "손실"]),
        ("를 로", ["x", "W", "δ[t]", "b2", "4.5", "1%", "Wx", "loss", "layer", "weight", "'가'", "가중치"]),
    ],
)
def test_a_particle_follows_the_sound_of_the_name(particles, names):
    through, to = particles.split()
    for name in names:
        with presenting(KOREAN):
            sentence = translate("Back through {users} to {name}:", users=name, name=name)
        assert sentence == f"{name}{through} 거쳐 {name}{to} 역전파한다."


def test_a_particle_follows_a_name_that_a_picture_marks_as_italic():
    with presenting(KOREAN):
        assert translate("to {name}", name=MARKED.word("m", italic=True)).endswith("으로")


@pytest.mark.parametrize("name", ["{name}", "{0.__class__}", "{", "Forward", "x은(는)"])
def test_a_field_is_never_a_template(name):
    assert translate("The gradient of {name}", name=name) == f"The gradient of {name}"
    with presenting(KOREAN):
        assert translate("The gradient of {name}", name=name) == f"{name}의 기울기"


def test_wide_characters_take_two_columns():
    assert columns("h의 기울기") == 10
    assert wrap("연쇄 법칙에 따라 h를 미분한다", 13, later_indent=" ") == [
        "연쇄 법칙에",
        " 따라 h를",
        " 미분한다",
    ]

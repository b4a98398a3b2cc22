"""Choosing a Korean particle by the sound of the name or the number before it.

The catalogue writes both forms after a field, as in ``{name}은(는)``. That becomes "L은", since L is read 엘,
but "x는", since x is read 엑스.
"""

import re
import unicodedata

_PARTICLES = {
    "은(는)": ("은", "는"),
    "이(가)": ("이", "가"),
    "을(를)": ("을", "를"),
    "과(와)": ("과", "와"),
    "(으)로": ("으로", "로"),
}
"""For each way to write both forms: the form after a consonant, and the form after a vowel."""

_VOWEL, _RIEUL, _CONSONANT = "vowel", "ㄹ", "another consonant"
_FINALS, _FINAL_RIEUL = 28, 8  # Unicode lists each syllable with no final consonant, and then with each of 27


def with_particle(text: str, after: str) -> str:
    """``text`` with the particle at its start, if it has one in both forms, chosen to follow ``after``."""
    for both, (after_consonant, after_vowel) in _PARTICLES.items():
        if text.startswith(both):
            sound = _last_sound(after)
            is_open = sound == _VOWEL or (sound == _RIEUL and after_vowel == "로")
            return (after_vowel if is_open else after_consonant) + text.removeprefix(both)
    return text


def _last_sound(text: str) -> str:
    """How a name, a number or a formula ends when it is read aloud. Closing brackets are not read."""
    text = "".join(filter(str.isprintable, text))  # pictures mark their italics with control characters
    text = text.rstrip(" )]}|'\"_.")
    if text.endswith(("²", "³", "′", "ε")):  # 제곱, 프라임, 엡실론
        return _CONSONANT
    text = unicodedata.normalize("NFKC", text)  # a subscript is read like its letter
    if re.search("[가-힣]$", text):
        final = (ord(text[-1]) - ord("가")) % _FINALS
        return {0: _VOWEL, _FINAL_RIEUL: _RIEUL}.get(final, _CONSONANT)
    if text.endswith(("1", "7", "8")):  # 일, 칠, 팔
        return _RIEUL
    if text.endswith(("0", "3", "6")):  # 영 (or 십, 백, 천), 삼, 육
        return _CONSONANT
    letters = re.search("[A-Za-z][a-z]*$", text)
    return _last_sound_in_latin(letters[0].lower()) if letters else _VOWEL


def _last_sound_in_latin(letters: str) -> str:
    """The same for an English word, as Korean spells it, or for letters that are read one by one."""
    is_word = len(letters) > 2 and re.search("[aeiouy]", letters)
    if re.search("le?$", letters) or (letters.endswith("r") and not is_word):  # 엘, 스케일, 알
        return _RIEUL
    if re.search("[mn]e?$", letters):  # 엠, 히든, 타임
        return _CONSONANT
    if is_word and re.search("(ng|ck|out|[^aeiou][aeiou][bckpt])$", letters):  # 임베딩, 스텝
        return _CONSONANT
    return _VOWEL

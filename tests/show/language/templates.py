"""Finding the English templates in the source."""

import ast
import functools
import re
from pathlib import Path

import loopgrad

ROOT = Path(loopgrad.__file__).parent
MARKERS = {"translate", "message", "Words"}


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def marked_in(source):
    """The literal templates of the calls in some Python source, with the fields that each call fills."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in MARKERS and node.args:
            template = node.args[0]
            assert not isinstance(template, ast.JoinedStr | ast.BinOp), ast.unparse(node)
            if is_text(template):
                yield template.value, None if node.func.id == "message" else {x.arg for x in node.keywords}


def constants_in(source):
    """The texts that a module of messages assigns to its names, without the keys of its dicts."""
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign):
            parts = statement.value.values if isinstance(statement.value, ast.Dict) else [statement.value]
            yield from (node.value for part in parts for node in ast.walk(part) if is_text(node))


@functools.cache
def uses():
    """Each use of a template: its text, and the fields that it is given, or None if those come later."""
    found = []
    for path in sorted(ROOT.rglob("*.py")):
        source = path.read_text("utf-8")
        if path.name == "messages.py" and path.is_relative_to(ROOT / "show"):
            found += [(text, None) for text in constants_in(source)]
        elif re.search(r"show\.language import|\bWords\(", source):
            found += marked_in(source)
    page = (ROOT / "show" / "page" / "page.html").read_text("utf-8")
    return found + [(text, set()) for text in re.findall(r"\{\{(.+?)\}\}", page)]


def templates():
    return {text for text, _ in uses()}

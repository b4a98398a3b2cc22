"""The reference in docs/reference lists every public name, and each name there is fully documented."""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap

import pytest

from tests.test_docs import PYTHON, ROOT

PUBLIC_MODULES = ["loopgrad"] + [
    f"loopgrad.{name}"
    for name in ("export", "jax", "nn", "optim", "parallel", "random", "readers", "sklearn", "torch")
]
# The options that follow each "::: name" line, by name.
DIRECTIVES = {
    name: options
    for page in sorted((ROOT / "docs" / "reference").glob("*.md"))
    for name, options in re.findall(r"^::: (\S+)\n((?: .*\n)*)", page.read_text("utf-8"), re.MULTILINE)
}


def section(doc, title):
    """The indented text under a heading of a Google-style docstring."""
    found = re.search(rf"^{title}:\n((?: +.*\n|\n)*)", doc + "\n", re.MULTILINE)
    return textwrap.dedent(found[1]) if found else ""


def faults_of_callable(function, doc, has_other_example=False):
    """What ``doc`` fails to say of a function or class."""
    if not doc:
        return ["no docstring"]
    signature = inspect.signature(function)
    arguments = set(signature.parameters) - {"self", "cls"}
    entries = section(doc, "Args") + section(doc, "Attributes")  # A dataclass's arguments are its attributes.
    documented = set(re.findall(r"^\**(\w+)(?: \(.*\))?:", entries, re.MULTILINE))
    faults = []
    if missing := arguments - documented:
        faults.append(f"Args lacks {', '.join(sorted(missing))}")
    returns_value = signature.return_annotation not in (None, "None", signature.empty)
    if returns_value and not (section(doc, "Returns") or section(doc, "Yields")):
        faults.append("no Returns")
    if not has_other_example and ">>> " not in section(doc, "Examples"):
        faults.append("no example")
    return faults


def shown_members(cls, options):
    """The names of the members that the reference shows of a class, given its directive's options."""
    if listed := re.search(r"members: \[(.*)\]", options):
        return re.findall(r"\w+", listed[1])
    classes = cls.__mro__ if "inherited_members: true" in options else [cls]
    names = {name for each in classes if each.__module__.startswith("loopgrad") for name in vars(each)}
    return sorted(name for name in names if name == "__call__" or not name.startswith("_"))


def faults_of_class(cls, options):
    """What the docstrings of a class and its methods lack. The class's example may serve for its methods."""
    doc = inspect.cleandoc(cls.__doc__ or "")
    # Users construct a class if its own example does. Of the others, they only get instances.
    is_constructed = re.search(rf"\b{cls.__name__}\(", section(doc, "Examples"))
    has_arguments = is_constructed and inspect.isfunction(cls.__init__)
    faults = faults_of_callable(cls.__init__ if has_arguments else lambda: None, doc)
    for name in shown_members(cls, options):
        member = getattr(cls, name, None)
        if isinstance(member, property) and not member.__doc__:
            faults.append(f"{name}: no docstring")
        elif inspect.isfunction(member) or inspect.ismethod(member):
            in_example = name == "__call__" or re.search(rf"[. ]{name}\(", section(doc, "Examples"))
            own_doc = inspect.cleandoc(member.__doc__ or "")
            faults += [f"{name}: {fault}" for fault in faults_of_callable(member, own_doc, in_example)]
    return faults


@pytest.mark.parametrize("name", DIRECTIVES)
def test_a_public_name_has_its_arguments_result_and_example(name):
    public = pkgutil.resolve_name(name)
    if inspect.isclass(public):
        faults = faults_of_class(public, DIRECTIVES[name])
    else:
        faults = faults_of_callable(public, inspect.getdoc(public))
    assert not faults, f"{name}: {'; '.join(faults)}"


def test_an_incomplete_docstring_is_found_out():
    def scale(x, factor=2) -> float:
        """Scales x by the factor.

        Args:
            x: A number, to be multiplied by the
                factor: 2 by default.
        """

    assert faults_of_callable(scale, inspect.getdoc(scale)) == [
        "Args lacks factor",
        "no Returns",
        "no example",
    ]


def names_that_the_manual_imports():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        if page.name in ("architecture.md", "contributing.md"):  # These show the internals.
            continue
        for block in PYTHON.findall(page.read_text("utf-8")):
            for node in ast.walk(ast.parse(textwrap.dedent(block))):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("loopgrad"):
                    yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_reference_misses_no_public_name():
    public = set(names_that_the_manual_imports())
    for module in PUBLIC_MODULES:
        public.update(f"{module}.{name}" for name in importlib.import_module(module).__all__)
    assert {"loopgrad.scan", "loopgrad.tasks.text.train_text"} <= public
    missing = [
        name for name in public - DIRECTIVES.keys() if not inspect.ismodule(pkgutil.resolve_name(name))
    ]
    assert sorted(missing) == []

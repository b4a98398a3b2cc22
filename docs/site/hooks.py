"""MkDocs hooks that let the same Markdown serve both the repository and the site.

The pages link to files by their places in the repository, some of which are outside docs/. These hooks give
each such file a page, and point the links at it. The README becomes the home page, and a linked source file
or folder becomes a listing under source/. A notebook is copied there, to be downloaded.
"""

import os
import posixpath
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
ROOT_PAGES = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
# Code is matched first, so that what looks like a link inside it is passed over.
CODE_OR_LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?P<path>[^)#:\s]+)(?P<anchor>#[^)\s]*)?\)", re.DOTALL)


def site_path(path):
    """Returns where a file or folder of the repository stands in the site."""
    if path in ROOT_PAGES:
        return ROOT_PAGES[path]
    if path.is_relative_to(DOCS) and path.is_file():
        return path.relative_to(DOCS).as_posix()
    suffix = "" if path.suffix == ".ipynb" else ".md"
    return f"source/{path.relative_to(ROOT).as_posix().lstrip('.')}{suffix}"


def listing(path):
    """Returns a Markdown page that shows a source file, or links to the Python files in a folder."""
    title = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        files = sorted(path.glob("*.py"))
        return title + "".join(f"- [`{file.name}`]({path.name}/{file.name})\n" for file in files)
    return f"{title}````{path.suffix.lstrip('.')}\n{path.read_text('utf-8')}````\n"


def relink(markdown, path):
    """Rewrites the links of the page that stands for ``path``. Returns the new text, and what it links to."""
    targets = []

    def replace(match):
        if not match["path"]:
            return match[0]
        target = Path(os.path.normpath(path.parent / match["path"]))
        if not target.exists():
            return match[0]  # MkDocs reports it.
        targets.append(target)
        link = posixpath.relpath(site_path(target), posixpath.dirname(site_path(path)) or ".")
        return f"]({link}{match['anchor'] or ''})"

    return CODE_OR_LINK.sub(replace, markdown), targets


def typeset(block):
    """Returns a math block as MathML, which browsers draw with no script."""
    latex = block[1].replace("{aligned}", "{align*}").replace(r"\mathrm{d}", r"\text{d}")
    latex = latex.replace(r"\mathbf{1}", "\\text{\N{MATHEMATICAL BOLD DIGIT ONE}}")
    return f'<div class="formula">{convert(latex, display="block")}</div>'


def on_page_markdown(markdown, **_):
    """Typesets math blocks as GitHub does, and unescapes a pipe inside code in a table.

    GitHub needs the backslash before that pipe, and MkDocs would show it.
    """
    markdown = re.sub(r"^```math\n(.*?)```", typeset, markdown, flags=re.MULTILINE | re.DOTALL)

    def unescape_row(row):
        return re.sub(r"`[^`]*`", lambda code: code[0].replace("\\|", "|"), row[0])

    return re.sub(r"^\|.*", unescape_row, markdown, flags=re.MULTILINE)


def on_files(files, config):
    """Rewrites every page's links, and adds the pages that they lead to."""
    pending = [*ROOT_PAGES, *(Path(file.abs_src_path) for file in files.documentation_pages())]
    seen = set(pending)
    while pending:
        path = pending.pop()
        if path.suffix == ".ipynb":
            files.append(File.generated(config, site_path(path), abs_src_path=str(path)))
            continue
        if site_path(path).startswith("source/"):
            markdown = listing(path)
        elif path.suffix == ".md":
            markdown = path.read_text("utf-8")
        else:
            continue  # MkDocs copies pictures as they are.
        markdown, targets = relink(markdown, path)
        if page := files.get_file_from_path(site_path(path)):
            page.content_string = markdown
        else:
            files.append(File.generated(config, site_path(path), content=markdown))
        pending += set(targets) - seen
        seen.update(targets)
    return files

"""Showing our pages inside a notebook, with no effect on the notebook or on each other.

A page is shown in an iframe that takes the height of its content. ``inline`` writes that iframe for a
``_repr_html_``. ``document`` writes a page that moves into one by itself if it is pasted into another page,
as ``IPython.display.HTML(work.html())`` does.
"""

import json
from html import escape

from loopgrad.show import settings
from loopgrad.show.language import message, translate

_MARK = '<meta name="loopgrad-page">'
# The mark lies in the head only if the page is a document of its own. Pasted, it lands in the host's body.
_OWN_ROOT = ':root:has(> head > meta[name="loopgrad-page"])'
_FRAME_STYLE = "display:block;width:100%;height:0;border:0"
_FALLBACK_STYLE = "overflow:auto;max-height:40em;white-space:pre;line-height:1.3"
# Without its style and script, a pasted page would run its numbers together. It shows only this.
_UNTRUSTED = message("To see this page, trust the notebook or run the cell again.")

# The iframe's load handler. Until it runs, the iframe has no height and the fallback after it is in view.
_ON_LOAD = """
const root = this.contentDocument.documentElement;
const fit = () => { this.style.height = Math.ceil(root.getBoundingClientRect().height) + 'px'; };
new this.contentWindow.ResizeObserver(() => requestAnimationFrame(fit)).observe(root);
fit();
if (this.nextElementSibling?.matches('.loopgrad-fallback')) this.nextElementSibling.style.display = 'none';
""".replace("\n", " ").strip()

_MOVE_INTO_FRAMES = f"""
for (const page of document.querySelectorAll(".loopgrad-page")) {{
  const frame = document.createElement("iframe");
  frame.title = page.dataset.title;
  frame.style = {json.dumps(_FRAME_STYLE)};
  frame.setAttribute("onload", {json.dumps(_ON_LOAD)});
  frame.srcdoc = `<!doctype html><html lang="${{page.lang}}">{_MARK}${{page.outerHTML}}`;
  page.replaceWith(frame);
}}"""


def document(title: str, body: str, style: str, script: str = "", fonts: str = "") -> str:
    """A whole HTML document whose style and script never reach a page that it is pasted into.

    Args:
        title: Plain text.
        body: The HTML of the content. It is put in a wrapper that takes no part in the layout.
        style: CSS, which is nested in a rule for the root element. So ``&`` stands for ``:root``, and
            ``@media`` works but ``@font-face`` and ``@page`` do not.
        script: JavaScript, which runs after the content has been parsed.
        fonts: The ``@font-face`` rules.
    """
    language = settings.current().language
    return f"""<!doctype html>
<html lang="{language}">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
{_MARK}
<title>{escape(title)}</title>
<link rel="icon" href="data:,">
</head>
<body>
<div class="loopgrad-page" lang="{language}" data-title="{escape(title)}" style="display:contents">
<style>
{fonts}
:where({_OWN_ROOT}) {{
color-scheme: light; background: #fff;
&:lang(ko) {{ word-break: keep-all; }}
.loopgrad-untrusted {{ display: none; }}
.loopgrad-content {{ display: contents !important; }}
{style}
}}
</style>
<p class="loopgrad-untrusted">{escape(translate(_UNTRUSTED))}</p>
<div class="loopgrad-content" style="display:none">
{body}
</div>
<script>
if (document.querySelector('{_OWN_ROOT}')) (() => {{
{script}
}})();
else {_MOVE_INTO_FRAMES}
</script>
</div>
</body>
</html>
"""


def inline(page: str, title: str, fallback: str) -> str:
    """The HTML for a ``_repr_html_`` that shows a page in an iframe.

    Args:
        page: A whole HTML document with a background of its own. Its height must not depend on the window's.
        title: Plain text that names the iframe for screen readers.
        fallback: Plain text to show where scripts or iframes are removed, as in an untrusted notebook. It
            takes the notebook's own colours.
    """
    frame = f'title="{escape(title)}" style="{_FRAME_STYLE}" onload="{escape(_ON_LOAD)}"'
    return (
        f'<div><iframe {frame} srcdoc="{escape(page)}"></iframe>'
        f'<pre class="loopgrad-fallback" style="{_FALLBACK_STYLE}">{escape(fallback)}</pre></div>'
    )

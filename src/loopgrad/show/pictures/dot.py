"""A drawing in Graphviz's DOT language, for people who lay it out or change it themselves."""

from collections.abc import Hashable

from loopgrad.show.pictures.drawing import Drawing, Text


def dot(drawing: Drawing) -> str:
    """The DOT source of a drawing, with plain-text labels that hold the numbers of the visible step."""

    def label(text: Text, group: Hashable, title: list[str] | None = None) -> str:
        """A quoted label: the title, and then the version of ``text`` for the group's visible step."""
        lines = list(title or [])
        for block in text.get(None, text.get(drawing.shown.get(group), [])):
            rows = ["  ".join(row) for row in block.rows]
            lines += [f"{block.label}: {rows[0]}" if block.label else rows[0], *rows[1:]]
        return _quoted(lines)

    node = {key: f"n{i}" for i, key in enumerate(drawing.boxes)}
    notes = [block.rows[0][0] for block in drawing.captions if block.role == "note"]
    lines = ["rankdir=LR", f"label={_quoted(notes)}", "node [shape=box, style=rounded]"]
    for key, box in drawing.boxes.items():
        shape = {"neuron": ", shape=circle", "heading": ", shape=plain"}.get(box.kind, "")
        lines.append(f"{node[key]} [label={label(box.text, box.group, box.title)}{shape}]")
    for i, (key, title) in enumerate(drawing.groups.items()):
        members = "; ".join(node[box.key] for box in drawing.boxes.values() if box.group == key)
        lines.append(f"subgraph cluster{i} {{ label={label(title, key)}; {members} }}")
    for arrow in drawing.arrows:
        text = label(arrow.text, drawing.boxes[arrow.target].group)
        loop = ", style=dashed, constraint=false" if arrow.is_loop else ""
        lines.append(f"{node[arrow.source]} -> {node[arrow.target]} [label={text}{loop}]")
    return "digraph circuit {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _quoted(lines: list[str]) -> str:
    """The lines as one DOT string, escaped so that the user's text stays text."""
    return '"' + "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in lines) + '"'

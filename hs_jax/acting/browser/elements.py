"""What is in the window: Chromium's accessibility tree, joined with the places of its nodes.

That tree has no role for a span or a shape that reacts to clicks, so the DOM is walked, and each node looked up in it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

STYLES = ["overflow-x", "overflow-y", "position", "visibility", "display"]
_TEXT_NODE = 3
_WITHOUT_MEANING = {"", "generic", "none", "paragraph", "LabelText", "LineBreak", "RootWebArea", "MenuListPopup"}
_STATES = ("checked", "selected", "expanded", "disabled", "focused")

Point = tuple[int, int]


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def within(self, other: "Box") -> "Box":
        return Box(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    @property
    def is_empty(self) -> bool:
        return self.right - self.left < 1 or self.bottom - self.top < 1

    @property
    def centre(self) -> Point:
        return int((self.left + self.right) / 2), int((self.top + self.bottom) / 2)


class Element(NamedTuple):
    node: int  # Chromium's id, which lasts as long as the node.
    depth: int
    role: str
    name: str
    details: tuple[str, ...]  # Its value and its states.
    box: Box  # As much as is in view, and of text that wraps the first such line. It may be empty.
    reacts: bool


class _Line(NamedTuple):
    box: Box
    text: str


class _Inherited(NamedTuple):
    clip: Box
    absolute_clip: Box  # What holds for a descendant that is positioned absolutely.
    depth: int = 0
    said: str = ""  # By the nearest element that is listed, so that its text is not listed again.


def elements_of(snapshot: Mapping[str, Any], tree: Mapping[str, Any], window: Box) -> Iterator[Element]:
    """In the order of the document, without what lies in frames."""
    strings, document = snapshot["strings"], snapshot["documents"][0]
    nodes, layout = document["nodes"], document["layout"]
    accessible = {node.get("backendDOMNodeId"): node for node in tree["nodes"] if not node["ignored"]}
    clickable, lines = set(nodes["isClickable"]["index"]), _lines(document, strings)
    boxes = _boxes(document, lines)
    laid_out = dict(zip(reversed(layout["nodeIndex"]), reversed(layout["styles"]), strict=True))
    passed = {-1: _Inherited(window, window)}
    for index, parent in enumerate(nodes["parentIndex"]):
        passed[index] = above = passed[parent]
        tag = strings[nodes["nodeName"][index]].lower()
        if not laid_out.get(index) or tag in ("html", "body") or tag.startswith("::"):
            continue
        *overflow, position, visibility, display = (strings[style] for style in laid_out[index])
        is_text, (whole, first_line) = nodes["nodeType"][index] == _TEXT_NODE, boxes[index]
        clip = above.clip if is_text else {"fixed": window, "absolute": above.absolute_clip}.get(position, above.clip)
        inner = clip if set(overflow) == {"visible"} or display == "inline" else clip.within(whole)
        passed[index] = above._replace(clip=inner, absolute_clip=above.absolute_clip if position == "static" else inner)

        node = accessible.get(nodes["backendNodeId"][index], {})
        role, name = (" ".join(str(node.get(key, {}).get("value", "")).split()) for key in ("role", "name"))
        properties = {one["name"]: one["value"].get("value") for one in node.get("properties", ())}
        reacts = index in clickable or bool(properties.get("focusable"))
        if is_text:
            role, reacts, is_listed = "text", False, name not in above.said
        else:
            is_listed = reacts or role not in _WITHOUT_MEANING or bool(name)
        if is_listed and visibility == "visible" and not whole.is_empty:
            box = (first_line if is_text or display == "inline" else whole).within(clip)
            shown = [line for line in lines.get(index, ()) if is_text and not line.box.within(clip).is_empty]
            if shown and len(shown) < len(lines[index]):
                box, name = shown[0].box.within(clip), " ".join(word for line in shown for word in line.text.split())
            role, details = tag if role in _WITHOUT_MEANING else role, _details(node, properties)
            yield Element(nodes["backendNodeId"][index], above.depth, role, name, details, box, reacts)
            passed[index] = passed[index]._replace(depth=above.depth + (not box.is_empty), said=name)


def _lines(document: Mapping[str, Any], strings: Sequence[str]) -> dict[int, list[_Line]]:
    """Of each node of text."""
    layout, boxes, found = document["layout"], document["textBoxes"], defaultdict[int, list[_Line]](list)
    # In the units in which Chromium counts.
    units = {at: strings[layout["text"][at]].encode("utf-16-le", "surrogatepass") for at in set(boxes["layoutIndex"])}
    for at, bounds, start, length in zip(*map(boxes.get, ("layoutIndex", "bounds", "start", "length")), strict=True):
        text = units[at][2 * start : 2 * (start + length)].decode("utf-16-le", "replace")
        found[layout["nodeIndex"][at]].append(_Line(_in_window(document, *bounds), text))
    return found


def _boxes(document: Mapping[str, Any], lines: Mapping[int, Sequence[_Line]]) -> dict[int, tuple[Box, Box]]:
    """Of each node: the whole, and its first line of text. The middle of the whole may miss that."""
    layout, parents, first = document["layout"], document["nodes"]["parentIndex"], dict[int, Box]()
    for node, own in lines.items():
        while node >= 0 and node not in first:
            first[node], node = own[0].box, parents[node]
    placed = zip(layout["nodeIndex"][::-1], layout["bounds"][::-1], strict=True)
    wholes = {node: _in_window(document, *bounds) for node, bounds in placed}
    return {node: (whole, first.get(node, whole)) for node, whole in wholes.items()}


def _in_window(document: Mapping[str, Any], left: float, top: float, width: float, height: float) -> Box:
    left, top = left - document["scrollOffsetX"], top - document["scrollOffsetY"]
    return Box(left, top, left + width, top + height)


def _details(node: Mapping[str, Any], properties: Mapping[str, Any]) -> tuple[str, ...]:
    value = node.get("value", {}).get("value", "")
    states = (state for state in _STATES if properties.get(state) in (True, "true"))
    return *[f"value={value!r}"] * (value != ""), *states

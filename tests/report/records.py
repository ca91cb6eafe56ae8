"""Records written by hand from the documented format, and pages read back."""

import json
from html.parser import HTMLParser
from pathlib import Path

from monitorkit.cli import main


def layout(monitor, stats, groups, id=0):
    return {"type": "layout", "id": id, "monitor": monitor, "stats": stats, "groups": groups}


def values(step, *columns, id=0):
    return {"type": "values", "layout": id, "step": step, "values": columns}


def firing(step, monitor="guard", **fields):
    head = {"type": "firing", "step": step, "monitor": monitor, "stat": "l2", "group": "total", "value": 9.5}
    return head | {"layer": None, "rank": None, "threshold": 2.0, "skipped": True} | fields


def write(folder, *lines, version=1):
    record = Path(folder, "record.jsonl")
    record.parent.mkdir(parents=True, exist_ok=True)
    header = {"format": "monitorkit-record", "version": version, "monitors": {}}
    record.write_text("".join(json.dumps(line) + "\n" for line in (header, *lines)))
    return record


class Page(HTMLParser):
    """Its tags with their attributes, its visible text, and its figures by caption."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.captions, self._inside = [], [], [], None
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag in ("script", "style", "figcaption"):
            self._inside = dict(attrs).get("id", tag)
        if tag == "figcaption":
            self.captions.append("")

    def handle_endtag(self, tag):
        if tag in ("script", "style", "figcaption"):
            self._inside = None

    def handle_data(self, data):
        if self._inside == "data":
            self.data = json.loads(data)
        elif self._inside == "figcaption":
            self.captions[-1] += data
        elif self._inside is None:
            self.texts.append(data)

    @property
    def text(self):
        return " ".join(self.texts)

    def count(self, css_class):
        return sum(css_class in (attrs.get("class") or "").split() for _, attrs in self.tags)

    def traces(self, caption, kind="scatter"):
        charts = [chart for name, chart in zip(self.captions, self.data["charts"], strict=True) if name == caption]
        return [trace for chart in charts for trace in chart["data"] if trace.get("type", "scatter") == kind]


def report(*dirs):
    main(["report", *dirs, "-o", "report.html"])
    return Page(Path("report.html").read_text("utf-8"))

"""Reading what a run left behind, by the public commands and the documented formats alone."""

import gzip
import html
import io
import json
import re
from contextlib import redirect_stdout
from pathlib import Path

import monitorkit
from monitorkit.cli import main

FIXTURES = Path(__file__).parent / "fixtures"


def unpack(folder):
    """Copies the fixtures, as the release wrote them."""
    for file in FIXTURES.rglob("*.gz"):
        target = folder / file.relative_to(FIXTURES).with_suffix("")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(gzip.decompress(file.read_bytes()))
    return folder


def values(folder):
    """`{key: {step: [values]}}`, with the steps as text, as JSON has them."""
    found = {}
    for row in monitorkit.load(folder):
        key = "{monitor}/{stat}/{group}".format(**row)
        found.setdefault(key, {}).setdefault(str(row["step"]), []).append(row["value"])
    return found


def firings(launch, start=0):
    lines = map(json.loads, (launch / "record.jsonl").read_text().splitlines())
    fired = [line for line in lines if line.get("type") == "firing" and line["step"] >= start]
    return sorted(fired, key=lambda line: (line["step"], line["monitor"]))


def findings(folder):
    return [{field: x[field] for field in ("severity", "kind", "step", "layer")} for x in monitorkit.findings(folder)]


def _command(*words):
    with redirect_stdout(io.StringIO()) as printed:
        main([str(word) for word in words])
    return printed.getvalue()


def explained(folder):
    return _command("explain", folder).replace(str(folder), "DIR")


def verdicts(folder):
    found = json.loads(_command("explain", folder, "--json"))
    return [verdict | {"folder": Path(verdict["folder"]).relative_to(folder).as_posix()} for verdict in found]


def exported(folder):
    return _command("export", folder).splitlines()


def reported(folder):
    """The words on the release's page: findings, charts' titles and tables' rows."""
    page = folder.with_suffix(".html")
    _command("report", folder, "-o", page)
    text = page.read_text("utf-8")
    page.unlink()
    body = text[text.index("<section") : text.rindex("</section>")]
    parts = re.findall(r"<(li|figcaption|tr)\b[^>]*>(.*?)</\1>", body, re.DOTALL)
    return [" ".join(html.unescape(re.sub(r"<[^>]*>", " ", part)).split()) for _, part in parts]

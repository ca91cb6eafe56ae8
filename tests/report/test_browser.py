import os
import shutil
from math import nan

import pytest

from tests.report.records import Page, firing, layout, report, values, write
from tests.support.processes import run

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = ["</script><mark>x</mark>", '<a href="#x">link</a>', "<i>a</i> &amp; %{y} $title"]


@pytest.mark.skipif(CHROMIUM is None, reason="there is no Chromium on PATH")
def test_the_browser_draws_every_chart_and_shows_names_as_text(tmp_path):
    lines = [layout(MARKUP[0], ["l2"], ["total", *MARKUP]), layout("q", ["p5", "p50", "p95"], ["a"], id=1)]
    for step in range(4):
        lines += [values(step, [1, 2, 3, nan if step == 2 else 4]), values(step, [1], [2], [3], id=1)]
    histogram = (
        layout("h", ["histogram"], MARKUP[1:2], id=2),
        values(3, [{"low": 0, "high": 1, "counts": [1, 2]}], id=2),
    )
    write("run", *lines, *histogram, firing(1, MARKUP[0]))
    report("run")

    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []
    options = [*FLAGS, *sandbox, f"--user-data-dir={tmp_path / 'profile'}", "--virtual-time-budget=20000"]
    page = Page(run(CHROMIUM, *options, "--dump-dom", (tmp_path / "report.html").as_uri(), timeout=120))

    assert page.count("js-plotly-plot") == 7  # four curves, a heatmap, a band and a histogram
    assert page.count("js-line") >= 6
    assert page.count("js-fill") == 1
    tags = [tag for tag, _ in page.tags]
    assert tags.count("image") == 2  # the heatmap, and its non-finite cells
    assert [page.texts.count(name) for name in MARKUP] == [1, 2, 1]  # its rows, and a legend
    assert "mark" not in tags
    assert not any("#x" in attrs.values() for _, attrs in page.tags)
    assert not any("src" in attrs for _, attrs in page.tags)

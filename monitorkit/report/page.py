"""The report: one HTML file that needs nothing else."""

import json
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template

from monitorkit.report import figures, panels
from monitorkit.report.panels import Chart, Table
from monitorkit.report.run import Run, read_run

# A point costs up to about 20 bytes and plotly.js 5 MB, so these keep the page under 20 MB.
_POINTS = 500_000
_CHARTS_PER_SECTION = 200
_TABLE_CELLS = 20_000
_CELL_LENGTH = 120
_FINDINGS = 30


def write_report(dirs: Sequence[Path], output: Path) -> None:
    library = _plotly_js()
    runs = [read_run(dir) for dir in dirs]
    if not any(run.series or run.firings or run.verdicts for run in runs):
        raise ValueError(f"Nothing has been recorded yet in {', '.join(run.name for run in runs)}.")
    page = _render(runs, library)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8", errors="replace")


def _plotly_js() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise ValueError("A report needs plotly: pip install 'monitorkit[report]'") from error
    return get_plotlyjs()


def _render(runs: Sequence[Run], library: str) -> str:
    sections = {"Findings": "".join(_findings(runs, index) for index in range(len(runs)))}
    shown: list[Chart] = []
    for title, charts in panels.charts(runs).items():
        if kept := charts[:_CHARTS_PER_SECTION]:
            shown += kept
            sections[title] = _grid(kept, runs) + _omitted(len(charts) - len(kept), "charts")
    if tables := panels.tables(runs):
        sections["Tables"] = "".join(_table(table, runs, _TABLE_CELLS // len(tables)) for table in tables)

    data = {
        "events": [figures.events(run) for run in runs],
        "charts": [c.draw(_POINTS // len(shown)) | {"events": c.runs if c.over_steps else []} for c in shown],
    }
    assets = files(__package__) / "assets"
    return Template((assets / "page.html").read_text("utf-8")).substitute(
        title=escape(", ".join(run.name for run in runs)),
        links="".join(f'<a href="#section-{index}">{title}</a>' for index, title in enumerate(sections)),
        sections="\n".join(
            f'<section id="section-{index}"><h2>{title}</h2>{body}</section>'
            for index, (title, body) in enumerate(sections.items())
        ),
        # No name can end the script element once `<` is escaped.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        library=library,
        style=(assets / "page.css").read_text("utf-8"),
        script=(assets / "page.js").read_text("utf-8"),
    )


def _findings(runs: Sequence[Run], index: int) -> str:
    run = runs[index]
    found = run.assessment.findings
    items = "".join(
        f'<li><span class="kind {kind}">{kind}</span><span class="step">step {escape(f"{step:,}")}</span>'
        f"<p>{escape(text)}</p></li>"
        for kind, _, step, _, _, text, *_ in found[:_FINDINGS]
    )
    body = f"<ul>{items}</ul>" if found else f"<p>{escape(run.assessment.headline)}</p>"
    heading = f'<h3>{_run_name(runs, index)} <span class="note">{escape(" · ".join(_facts(run)))}</span></h3>'
    return f'<div class="card findings">{heading}{body}{_omitted(len(found) - _FINDINGS, "findings")}</div>'


def _facts(run: Run) -> Iterator[str]:
    yield f"launch {run.launch}"
    if everything := run.series.values():
        yield f"steps {min(s.steps[0] for s in everything):,} to {max(s.steps[-1] for s in everything):,}"
    else:
        yield "no values recorded"
    if run.resumes:
        yield f"resumed at {', '.join(map(str, run.resumes))}"


def _grid(charts: Iterable[Chart], runs: Sequence[Run]) -> str:
    cards = "".join(
        f'<figure class="card"><figcaption>{escape(chart.title)}{_whose(runs, chart.runs)}</figcaption>'
        '<div class="chart"></div></figure>'
        for chart in charts
    )
    return f'<div class="grid" style="--columns: {3 if len(runs) % 2 else 2}">{cards}</div>'


def _table(table: Table, runs: Sequence[Run], cells: int) -> str:
    groups = list(dict.fromkeys(group for column in table.columns.values() for group in column))
    kept = groups[: cells // (len(table.columns) + 1)]
    rows = [_row("th", ["group", *table.columns])]
    rows += [_row("td", [group, *(column.get(group, "") for column in table.columns.values())]) for group in kept]
    return (
        f'<details class="card"><summary>{escape(table.title)}{_whose(runs, [table.run])}</summary>'
        f"<table>{''.join(rows)}</table>{_omitted(len(groups) - len(kept), 'rows')}</details>"
    )


def show(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _row(tag: str, cells: Iterable[object]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(show(cell)[:_CELL_LENGTH])}</{tag}>' for cell in cells)}</tr>"


def _whose(runs: Sequence[Run], indices: Sequence[int]) -> str:
    """A chart of several runs has a legend instead."""
    return f' <span class="note">{_run_name(runs, indices[0])}</span>' if len(runs) > len(indices) == 1 else ""


def _run_name(runs: Sequence[Run], index: int) -> str:
    return f'<span style="color: {figures.color(index)}">●</span> {escape(runs[index].name)}'


def _omitted(count: int, things: str) -> str:
    return f'<p class="note">{count:,} more {things} are not shown.</p>' if count > 0 else ""

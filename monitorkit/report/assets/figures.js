// Each kind of figure as Plotly's traces and layout. A `view` has the step range, the chosen option and the width.

const LOG_SPAN = 100; // the ratio of highest to lowest value from which a scale is logarithmic
const DASHES = ["solid", "dash", "dot"];
const MARKS = {
  firing: ["triangle-down", "firing"],
  incident: ["diamond", "bad"],
  resume: ["triangle-right", "muted"],
};

function shade(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function runStyle(run) {
  const colors = shade("runs").split(/\s+/);
  return { color: colors[run % colors.length], dash: DASHES[Math.floor(run / colors.length) % DASHES.length] };
}

// Plotly reads tags in its labels, links among them, and shows their escapes as text.
function label(text, most = 100) {
  const short = text.length > most ? `…${text.slice(1 - most)}` : text;
  return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// Cuts the leading words of a dotted name to their initials, so that its indices stay: m.l.4.mlp.experts.8.
function abbreviated(name, most) {
  const parts = name.split(".");
  for (let index = 0; index < parts.length - 1 && parts.join(".").length > most; index++) {
    if (!/^\d*$/.test(parts[index])) parts[index] = parts[index][0];
  }
  return label(parts.join("."), most);
}

function number(value, digits = 4) {
  const rounded = Number(value.toPrecision(digits));
  return rounded && (Math.abs(rounded) >= 1e6 || Math.abs(rounded) < 1e-3) ? rounded.toExponential() : String(rounded);
}

function isWide(range) {
  return range !== null && range[0] > 0 && range[1] / range[0] >= LOG_SPAN;
}

// Marks have a strip of their own above the data, where they hide nothing and need no place on a log scale.
function stripTrace(name, steps, texts, symbol, color, height) {
  return {
    name,
    x: steps,
    y: steps.map(() => height),
    yaxis: "y2",
    text: texts.map((text) => label(text)),
    mode: "markers",
    marker: { symbol, color, size: 7 },
    hovertemplate: "%{text}<br>step %{x}<extra></extra>",
  };
}

// More marks than the strip has room for would only cover each other, and slow the page.
function spaced(trace, view) {
  if (!trace.yaxis || trace.x.length <= view.width / 2) return trace;
  const kept = buckets(trace.x, view.range, view.width / 2).map(([first]) => first);
  const [x, y, text] = [trace.x, trace.y, trace.text].map((all) => kept.map((index) => all[index]));
  return { ...trace, x, y, text };
}

function eventTraces(runs) {
  const traces = [];
  for (const run of runs) {
    for (const [kind, [symbol, color]] of Object.entries(MARKS)) {
      const marks = page.runs[run].marks.filter((mark) => mark.kind === kind);
      const whose = page.runs.length > 1 ? `${page.runs[run].name}: ` : "";
      const [steps, texts] = [marks.map((mark) => mark.step), marks.map((mark) => whose + mark.text)];
      const tint = runs.length > 1 ? runStyle(run).color : shade(color);
      if (marks.length) traces.push(stripTrace(kind, steps, texts, symbol, tint, 0.72));
    }
  }
  return traces;
}

// The line, and crosses where it is not finite.
function lineTraces(line, name, style) {
  const values = valuesOf(line);
  const read = [...line.steps.keys()].filter((index) => !Number.isNaN(values[index]));
  const x = read.map((index) => line.steps[index]);
  const y = read.map((index) => (Number.isFinite(values[index]) ? values[index] : null));
  // A line cannot show a point that has no finite neighbour.
  const sizes = y.map((_, index) => ((y[index - 1] ?? y[index + 1] ?? null) === null ? 5 : 0));
  const trace = {
    x,
    y,
    name: label(name),
    mode: sizes.some(Boolean) ? "lines+markers" : "lines",
    line: { width: 1.5, ...style },
    marker: { size: sizes, opacity: 1, line: { width: 0 } },
    hovertemplate: "%{fullData.name}<br>step %{x}: %{y:.5~g}<extra></extra>",
  };
  const bad = x.filter((_, index) => y[index] === null);
  const crosses = stripTrace(
    "not finite",
    bad,
    bad.map(() => `${name}: not finite`),
    "x",
    shade("bad"),
    0.25,
  );
  return bad.length ? [trace, crosses] : [trace];
}

// Plotly would fit the y axis to all the data, also to what is outside the step range.
function fittedAxis(traces, [from, to]) {
  const lines = traces.filter((trace) => !trace.yaxis);
  const inside = lines.flatMap(({ x, y }) => y.filter((_, index) => x[index] >= from && x[index] <= to));
  // A range between two readings has only the line that joins them.
  const nearest = lines.flatMap(({ x, y }) => {
    const next = x.findIndex((step) => step > to);
    return next > 0 ? [y[next - 1], y[next]] : [];
  });
  const range = extent(inside) ?? extent(nearest) ?? [0, 1];
  const [low, high] = isWide(range) ? range.map(Math.log10) : range;
  const margin = 0.06 * (high - low || Math.abs(high) || 1);
  const ticks = isWide(range) ? { type: "log", dtick: Math.ceil((high - low) / 5) } : { type: "linear" };
  return { ...ticks, range: [low - margin, high + margin] };
}

function poolingNote(parts, what = "the most extreme") {
  const most = Math.max(...parts.map((part) => part.pooled ?? 1));
  return most > 1 ? `Each value is ${what} of up to ${most.toLocaleString("en")} readings from its step on.` : "";
}

function curves(figure, view) {
  const lines = figure.lines.filter((line) => !view.hidden.has(line.run));
  const data = lines.flatMap((line) => lineTraces(line, page.runs[line.run].name, runStyle(line.run)));
  const limit = { type: "line", xref: "paper", x0: 0, x1: 1, line: { color: shade("firing"), width: 1, dash: "dot" } };
  const yaxis = fittedAxis(data, view.range);
  const [low, high] = yaxis.type === "log" ? yaxis.range.map((power) => 10 ** power) : yaxis.range;
  const shapes = figure.limits.filter((y) => y >= low && y <= high).map((y) => ({ ...limit, y0: y, y1: y }));
  const thinned = lines.find((line) => line.readings > line.steps.length);
  const note = thinned
    ? `Shows ${thinned.steps.length.toLocaleString("en")} of ${thinned.readings.toLocaleString("en")} readings, with the extremes.`
    : poolingNote(lines);
  return { data, layout: { yaxis, shapes }, note };
}

// Shades between each pair of percentiles from the outside in, and draws the odd one in the middle.
function bands(figure, view) {
  const grids = figure.grids.filter((grid) => namesOf(grid).includes(view.option));
  const { color } = runStyle(figure.runs[0]);
  const tracesOf = (grid, width) => lineTraces(lineOf(grid, view.option), grid.stat, { color, width });
  const data = [];
  for (let index = 0; index < grids.length >> 1; index++) {
    const [[low, ...crosses], [high]] = [tracesOf(grids[index], 0), tracesOf(grids.at(-1 - index), 0)];
    data.push(low, { ...high, fill: "tonexty", fillcolor: `${color}26` }, ...crosses);
  }
  if (grids.length % 2) data.push(...tracesOf(grids[grids.length >> 1], 1.5));
  return { data, layout: { yaxis: fittedAxis(data, view.range) }, note: poolingNote(grids) };
}

function histogram(figure, view) {
  const [low, high, ...counts] = unpack(figure.rows[namesOf(figure).indexOf(view.option)]);
  const trace = {
    type: "bar",
    x: counts.map((_, bin) => low + ((high - low) * (bin + 0.5)) / counts.length),
    y: counts,
    marker: { color: runStyle(figure.runs[0]).color, line: { width: 0 } },
    hovertemplate: "%{y} near %{x:.3~g}<extra></extra>",
  };
  const yaxis = { type: "log", dtick: 1, range: [-0.3, Math.log10(Math.max(1, extent(counts)?.[1] ?? 1)) + 0.1] };
  const layout = { xaxis: { title: { text: "value" }, fixedrange: true }, yaxis, bargap: 0.1 };
  return { data: [trace], layout, isOverSteps: false };
}

const KINDS = { curves, bands, histogram, layers, experts, ring };

// What a figure's menu offers, if it has one.
function optionsOf(figure) {
  if (figure.kind === "ring") return figure.views.map(({ name }) => name);
  return ["bands", "histogram"].includes(figure.kind) && !figure.layer ? layersOf(figure) : [];
}

function theme() {
  const axis = { automargin: true, gridcolor: shade("grid"), zeroline: false, exponentformat: "e" };
  return {
    font: { family: "system-ui, sans-serif", size: 11, color: shade("muted") },
    paper_bgcolor: shade("card"),
    plot_bgcolor: shade("card"),
    showlegend: false,
    hovermode: "closest",
    margin: { l: 44, r: 10, t: 4, b: 32 },
    hoverlabel: { bgcolor: shade("card"), bordercolor: shade("border"), font: { color: shade("text") } },
    xaxis: { ...axis, title: { text: "step", standoff: 4 } },
    yaxis: { ...axis, fixedrange: true },
  };
}

function plotOf(figure, view) {
  const plot = KINDS[figure.kind](figure, view);
  const layout = { ...plot.layout, template: { layout: theme() }, width: view.width, height: view.height };
  if (plot.isOverSteps === false) return { ...plot, layout };
  const margin = view.isZoomed ? 0 : 0.015 * (view.range[1] - view.range[0] || 1);
  layout.xaxis = { ...layout.xaxis, range: [view.range[0] - margin, view.range[1] + margin] };
  const events = eventTraces(figure.runs.filter((run) => !view.hidden.has(run)));
  const data = [...plot.data, ...events].map((trace) => spaced(trace, view));
  if (data.some((trace) => trace.yaxis)) {
    layout.yaxis = { ...layout.yaxis, domain: [0, 0.88] };
    layout.yaxis2 = { domain: [0.88, 1], range: [0, 1], visible: false, fixedrange: true };
  }
  return { ...plot, data, layout };
}

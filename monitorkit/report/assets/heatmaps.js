// The figures that have a row for each layer or expert, and a column for each step.

const HEATMAP_ROWS = 128;

// A scale says which of two values a pooled cell keeps, and then how the cells are coloured.
function fittedScale(grid) {
  grid.median ??= median(valuesOf(grid));
  return { oddness: (value) => (value === Infinity ? value : Math.abs(value - grid.median)), colors: fittedColors };
}

function fittedColors(cells) {
  const range = extent(cells.flat().filter((value) => value !== 0));
  if (!isWide(range)) return { place: (value) => value, style: { colorscale: "Viridis" } };
  const place = (value) => Math.log10(Math.max(value, range[0])); // zeros take the lowest colour
  const [low, high] = [Math.ceil(place(range[0])), Math.floor(place(range[1]))];
  const gap = Math.ceil((high - low + 1) / 6);
  const tickvals = Array.from({ length: Math.floor((high - low) / gap) + 1 }, (_, index) => low + index * gap);
  const colorbar = { tickvals, ticktext: tickvals.map((power) => number(10 ** power)) };
  return { place, style: { colorscale: "Viridis", colorbar } };
}

// For ratios, of which 1 is usual. Colours are fixed, so that a calm picture looks calm.
function ratioScale(most) {
  const place = (value) => Math.log(Math.min(Math.max(value, 1 / most), most)) / Math.log(most);
  const style = {
    zmin: -1,
    zmax: 1,
    colorscale: [
      [0, shade("low")],
      [0.5, shade("even")],
      [1, shade("high")],
    ],
    colorbar: { tickvals: [-1, 0, 1], ticktext: [`≤ 1/${most}`, "1", `≥ ${most}`] },
  };
  return {
    oddness: (value) => (value === Infinity ? value : Math.abs(place(value))),
    colors: () => ({ place, style }),
  };
}

function heatmap(grid, view, { oddness, colors }) {
  const names = namesOf(grid);
  const size = Math.ceil(names.length / HEATMAP_ROWS);
  const rows = Array.from({ length: Math.ceil(names.length / size) }, (_, row) =>
    Array.from({ length: Math.min(size, names.length - row * size) }, (_, index) => row * size + index),
  );
  const columns = buckets(grid.steps, view.range, Math.max(view.width / 4, 60));
  // A range inside one bin of steps still shows that bin.
  const before = grid.steps.findLastIndex((step) => step <= view.range[0]);
  if (!columns.length && before >= 0 && before < grid.steps.length - 1) columns.push([before], [before + 1]);
  const cells = pool(grid, rows, columns, oddness);
  const scale = colors(cells);

  const titles = rows.map((own) => names[own[0]] + (own.length > 1 ? ` +${own.length - 1}` : ""));
  const each = (convert) => cells.map((values, row) => values.map((value) => convert(value, row)));
  const base = {
    type: "heatmap",
    x: columns.map((own) => grid.steps[own[0]]),
    y: [...rows.keys()],
    hoverongaps: false,
    text: each((value, row) => `${label(titles[row])}: ${Number.isFinite(value) ? number(value) : "not finite"}`),
    hovertemplate: "%{text}<br>step %{x}<extra></extra>",
  };
  const colorbar = {
    thickness: 8,
    outlinewidth: 0,
    exponentformat: "e",
    len: 0.9,
    y: 0.45,
    xpad: 4,
    ...scale.style.colorbar,
  };
  const data = [
    { ...base, ...scale.style, colorbar, z: each((value) => (Number.isFinite(value) ? scale.place(value) : null)) },
  ];
  if (cells.some((values) => values.includes(Infinity))) {
    const red = {
      colorscale: [
        [0, shade("bad")],
        [1, shade("bad")],
      ],
      showscale: false,
    };
    data.push({ ...base, ...red, z: each((value) => (value === Infinity ? 1 : null)) });
  }
  const stride = Math.ceil(rows.length / (view.height / 20));
  const tickvals = base.y.filter((row) => (row - (grid.origin ?? 0)) % stride === 0);
  const ticktext = tickvals.map((row) => abbreviated(names[rows[row][0]], Math.round(view.width / 20)));
  const yaxis = { tickvals, ticktext, range: [rows.length - 0.5, -0.5], showgrid: false, ticklabeloverflow: "allow" };
  const pooled = (grid.pooled ?? 1) * Math.max(1, ...columns.map((own) => own.length));
  const rowNote = size > 1 ? ` A row has the most extreme of ${size}, and the name of the first.` : "";
  return {
    data,
    layout: { yaxis, xaxis: { showgrid: false } },
    pooled,
    rowNote,
    rows: rows.map((own) => names[own[0]]),
  };
}

function layers(figure, view) {
  const drawn = heatmap(figure.grid, view, fittedScale(figure.grid));
  return { ...drawn, note: poolingNote([drawn]) + drawn.rowNote };
}

function experts(figure, view) {
  const drawn = heatmap(figure.grid, view, ratioScale(4));
  return { ...drawn, rows: null, note: poolingNote([figure.grid], "from the sum") + drawn.rowNote };
}

// It has steps of its own: the last ones before the incident.
function ring(figure, view) {
  const grid = figure.views.find(({ name }) => name === view.option);
  const range = [grid.steps[0] - 0.5, grid.steps.at(-1) + 0.5];
  const { data, layout } = heatmap(grid, { ...view, range }, ratioScale(10));
  if (grid.origin !== null) {
    const marker = { symbol: "circle-open", size: 15, color: shade("text"), line: { width: 2 } };
    data.push({
      name: "origin",
      x: [figure.step],
      y: [grid.origin],
      mode: "markers",
      marker,
      cliponaxis: false,
      hoverinfo: "skip",
    });
  }
  const note = namesOf(grid).some((name) => / \+\d+$/.test(name))
    ? "A row named with +2 has the largest of 3 layers."
    : "";
  return { data, layout: { ...layout, xaxis: { range, fixedrange: true, showgrid: false } }, isOverSteps: false, note };
}

const { charts, events } = JSON.parse(document.getElementById("data").textContent);

const axis = { automargin: true, gridcolor: "#eef1f5", zeroline: false, exponentformat: "e" };
const defaults = {
  font: { family: "system-ui, sans-serif", size: 11, color: "#475569" },
  margin: { l: 44, r: 8, t: 6, b: 30 },
  legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  hoverlabel: { namelength: -1 },
  xaxis: { ...axis, title: { text: "step", standoff: 4 } },
  yaxis: axis,
};
const config = { responsive: true, displayModeBar: false };

// Marks have a strip of their own above the data, where they hide nothing and need no place on a log scale.
function withStrip(layout) {
  return {
    ...layout,
    yaxis: { ...layout.yaxis, domain: [0, 0.9] },
    yaxis2: { domain: [0.9, 1], range: [0, 1], visible: false, fixedrange: true },
  };
}

async function drawAll() {
  for (const [index, element] of document.querySelectorAll(".chart").entries()) {
    const chart = charts[index];
    const data = [...chart.data, ...structuredClone(chart.events.flatMap((run) => events[run]))];
    const layout = data.some((trace) => trace.yaxis === "y2") ? withStrip(chart.layout) : chart.layout;
    await Plotly.newPlot(element, data, { ...layout, template: { layout: defaults } }, config);
    await new Promise((resolve) => setTimeout(resolve)); // lets the browser paint and scroll between charts
  }
}

drawAll();

// The controls: the step range, the layer that is followed, and the runs that are shown.

const FOLLOWED_CHARTS = 60;
const SUGGESTIONS = 50;
const [from, to, search, followed] = ["from", "to", "layer", "followed"].map((id) => document.getElementById(id));
const tableRows = [...document.querySelectorAll("#tables tr")].filter((row) => row.querySelector("td"));
const layerNames = [
  ...new Set([...page.figures.flatMap(layersOf), ...tableRows.map((row) => row.cells[0].textContent)]),
].filter((name) => name !== "total");

function setRange(range) {
  shared.range = range;
  [from.value, to.value] = range ?? ["", ""];
  redraw();
}

function readRange() {
  const first = from.value === "" ? page.span[0] : from.valueAsNumber;
  const last = to.value === "" ? page.span[1] : to.valueAsNumber;
  const isValid = first < last || (from.value === "" && to.value === "");
  to.setCustomValidity(isValid ? "" : "The last step must come after the first.");
  if (!isValid) return;
  shared.range = from.value === "" && to.value === "" ? null : [first, last];
  redraw();
}

function zoomTo(step) {
  const reach = Math.max(25, Math.round((page.span[1] - page.span[0]) / 200));
  const last = Math.min(step + reach, page.span[1] + 1);
  setRange([Math.max(step - reach, page.span[0] - 1), last]);
}

function matching(text) {
  return layerNames.filter((name) => name.toLowerCase().includes(text.toLowerCase()));
}

// The layer that some text stands for: itself, the only one that ends in it or holds it, or its nearest parent.
function layerFor(text) {
  const isKnown = (layer) => layerNames.some((name) => isWithin(name, layer));
  if (isKnown(text)) return text;
  const matches = matching(text);
  const endings = matches.filter((name) => name.endsWith(text.startsWith(".") ? text : `.${text}`));
  if (endings.length === 1) return endings[0];
  if (matches.length) return matches.length === 1 ? matches[0] : null;
  const parts = text.split(".");
  const parents = parts.map((_, index) => parts.slice(0, -1 - index).join("."));
  return parents.find((parent) => layerNames.includes(parent)) ?? null;
}

function cardFor(figure) {
  const element = document.getElementById("card").content.firstElementChild.cloneNode(true);
  const whose = page.runs.length > 1 && figure.runs.length === 1 ? `${page.runs[figure.runs[0]].name}. ` : "";
  element.querySelector("h3").textContent = `${figure.title}, ${figure.layer}`;
  element.querySelector(".reading").textContent = whose + figure.reading;
  element.querySelector("code").textContent = figure.keys.length > 3 ? `${figure.keys[0]}, …` : figure.keys.join(", ");
  addCard(element, figure);
  return element;
}

// Copies of the tables that have rows about a layer, with those rows only.
function tablesAbout(layer) {
  const own = tableRows.filter((row) => isWithin(row.cells[0].textContent, layer));
  return [...new Set(own.map((row) => row.closest("details")))].map((table) => {
    const copy = table.cloneNode(true);
    for (const row of [...copy.querySelectorAll("tr")].slice(1)) {
      if (!isWithin(row.cells[0].textContent, layer)) row.remove();
    }
    copy.open = true;
    return copy;
  });
}

function followButton(name) {
  const button = Object.assign(document.createElement("button"), {
    type: "button",
    className: "link",
    textContent: name,
  });
  button.dataset.follow = name;
  return button;
}

function describe(text, layer, charts, matches) {
  if (layer === null) {
    const rest = matches > SUGGESTIONS ? ` These are the first ${SUGGESTIONS}.` : "";
    return matches ? `${matches} layers match.${rest}` : "No monitor with a chart or a table has such a layer.";
  }
  const instead =
    layer !== text && !layer.toLowerCase().includes(text.toLowerCase()) ? `Nothing has ${text} by itself. ` : "";
  const rest =
    charts > FOLLOWED_CHARTS ? ` Not shown: ${charts - FOLLOWED_CHARTS} more charts. Search for one of its parts.` : "";
  return `${instead}All that was recorded of this layer and its parts.${rest}`;
}

function follow(text) {
  const grid = followed.querySelector(".grid");
  [...grid.children].forEach(removeCard);
  followed.hidden = text === "";
  search.value = text;
  if (text === "") return search.focus();

  const layer = layerFor(text);
  const [figures, matches] = layer === null ? [[], matching(text)] : [figuresAbout(layer), []];
  followed.querySelector("h2").textContent = layer ?? `Search: ${text}`;
  followed.querySelector("[role=status]").textContent = describe(text, layer, figures.length, matches.length);
  followed.querySelector(".links").replaceChildren(...matches.slice(0, SUGGESTIONS).map(followButton));
  grid.append(...figures.slice(0, FOLLOWED_CHARTS).map(cardFor), ...(layer === null ? [] : tablesAbout(layer)));
  followed.querySelector("h2").focus({ preventScroll: true });
  followed.scrollIntoView();
}

function suggest() {
  const names = matching(search.value).slice(0, SUGGESTIONS);
  document.getElementById("layer-names").replaceChildren(...names.map((name) => new Option("", name)));
}

function paintSwatches() {
  for (const swatch of document.querySelectorAll(".swatch")) {
    const { color, dash } = runStyle(Number(swatch.dataset.run));
    Object.assign(swatch.style, { color, borderTopStyle: { solid: "solid", dash: "dashed", dot: "dotted" }[dash] });
  }
}

search.addEventListener("input", (event) => {
  // Picking a suggestion, or clearing the field with its button, is not typing.
  const isPicked = !event.inputType || event.inputType === "insertReplacementText";
  if (isPicked) follow(search.value);
  suggest();
});
search.form.addEventListener("submit", (event) => {
  event.preventDefault();
  follow(search.value.trim());
});
from.form.addEventListener("change", readRange);
from.form.addEventListener("reset", () => {
  to.setCustomValidity("");
  setRange(null);
});
document.addEventListener("click", ({ target }) => {
  if ("follow" in target.dataset) follow(target.dataset.follow);
  if ("step" in target.dataset) zoomTo(Number(target.dataset.step));
  if ("show" in target.dataset) {
    shared.hidden[target.checked ? "delete" : "add"](Number(target.dataset.show));
    redraw();
  }
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, select")) {
    event.preventDefault();
    search.select();
  }
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  paintSwatches();
  redraw();
});
new ResizeObserver(redraw).observe(document.querySelector("header"));
addEventListener("beforeprint", () => cards.forEach((card) => card.isStale && draw(card)));

for (const element of document.querySelectorAll("[data-figure]"))
  addCard(element, page.figures[element.dataset.figure]);
// A finding may name a layer of which there is no chart.
for (const button of document.querySelectorAll(".link[data-follow]"))
  button.disabled = layerFor(button.dataset.follow) === null;
paintSwatches();
suggest();

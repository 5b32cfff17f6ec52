// Draws the charts for the screen's width and colour scheme, and again when either changes.
"use strict";

const NARROW = matchMedia("(max-width: 640px)");
const DARK = matchMedia("screen and (prefers-color-scheme: dark)");

function specOf(figure, darkColours) {
  const { spec, narrow } = dataOf(figure);
  const { data, params, ...looks } = NARROW.matches ? { ...spec, ...narrow } : spec;
  const darkened = (_, value) => (typeof value === "string" && Object.hasOwn(darkColours, value) ? darkColours[value] : value);
  params.find((param) => param.name === "saving").value = false;
  return { ...(DARK.matches ? JSON.parse(JSON.stringify(looks), darkened) : looks), data, params };
}

// While the chart's menu saves it, its subtitle says what the page says around it.
function explainWhenSaved(view) {
  const save = view.toImageURL.bind(view);
  view.toImageURL = async (...options) => {
    await view.signal("saving", true).resize().runAsync();
    try {
      return await save(...options);
    } finally {
      await view.signal("saving", false).resize().runAsync();
    }
  };
}

function setUpCharts(darkColours) {
  const actions = { export: true, source: false, compiled: false, editor: false };
  const embedded = new Map();

  async function draw() {
    for (const figure of document.querySelectorAll("figure")) {
      const place = figure.querySelector("div");
      const options = { renderer: "svg", actions, scaleFactor: { png: 2 }, downloadFileName: figure.dataset.name };
      try {
        embedded.get(figure)?.finalize();
        const tooltip = { theme: DARK.matches ? "dark" : "light" };
        embedded.set(figure, await vegaEmbed(place, specOf(figure, darkColours), { ...options, tooltip }));
        explainWhenSaved(embedded.get(figure).view);
      } catch (error) {
        place.textContent = `This chart could not be drawn: ${error.message}`;
        console.error(error);
      }
    }
  }

  let drawing = draw();
  for (const query of [NARROW, DARK]) query.addEventListener("change", () => (drawing = drawing.then(draw)));
  return drawing;
}

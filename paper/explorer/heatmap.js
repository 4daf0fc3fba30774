// The visible window of the heatmap. Its cells have equal size, so a diagonal is a straight line.
"use strict";

const MARGIN = { left: 44, top: 6, probabilityBars: 24, tokenLabels: 80 };
const COLUMN_WIDTH = 19;
let heatmapWindow = { response: null, firstAnchor: 0 };

// Returns the window's first anchor. The window moves only if the selection is outside it.
function updateHeatmapWindow(view, response, columnCount) {
  const selectionStart = response.selectedEvent?.anchor ?? view.anchor;
  const selectionEnd = response.targetPosition;
  let firstAnchor = heatmapWindow.response === view.response ? heatmapWindow.firstAnchor : null;
  const containsSelection =
    firstAnchor !== null &&
    selectionStart >= firstAnchor &&
    selectionEnd < firstAnchor + columnCount;
  if (view.anchor !== null && !containsSelection) {
    const centredAnchor = Math.round((selectionStart + selectionEnd - columnCount) / 2);
    firstAnchor = Math.max(
      Math.min(centredAnchor, selectionStart, response.tokens.length + 1 - columnCount),
      selectionEnd + 1 - columnCount,
    );
  }
  heatmapWindow = { response: view.response, firstAnchor: Math.max(firstAnchor ?? 0, 0) };
  return heatmapWindow.firstAnchor;
}

function renderHeatmap(page, response) {
  const { index, view } = page;
  const { colour } = index.probes.find(({ key }) => key === view.probe);
  const width = getElement("heatmap").clientWidth;
  const minColumnCount = Math.max(response.selectedEvent?.offset ?? 0, view.offset) + 2;
  const columnCount = Math.max(Math.floor((width - MARGIN.left) / COLUMN_WIDTH), minColumnCount);
  const firstAnchor = updateHeatmapWindow(view, response, columnCount);
  const cellWidth = (width - MARGIN.left - 2) / columnCount;
  const cellHeight = Math.min(18, Math.max(240 / index.offsets, 4));
  const getX = (anchor) => MARGIN.left + (anchor - firstAnchor) * cellWidth;
  const getY = (offset) => MARGIN.top + (index.offsets - offset) * cellHeight;
  const getCellBounds = (anchor, offset) => ({
    x: getX(anchor),
    y: getY(offset),
    width: cellWidth,
    height: cellHeight,
  });
  const isVisible = (anchor) => anchor >= firstAnchor && anchor < firstAnchor + columnCount;
  const baselineY = getY(0) + (response.mass.length ? MARGIN.probabilityBars : 0);
  const shapes = [];

  function addShape(tag, attributes, ...children) {
    const shape = createSvgElement(tag, attributes, ...children);
    shapes.push(shape);
    return shape;
  }

  function addCellColumn(anchor) {
    for (let offset = 1; offset <= index.offsets; offset++) {
      const prediction = response.getPrediction(anchor, offset);
      const onclick = () => page.navigate({ anchor, offset });
      const tooltip = `k = ${offset}: ${formatPrediction(index, prediction)}`;
      const fill = `color-mix(in srgb, ${colour} ${100 * Math.sqrt(prediction)}%, #f7f7f7)`;
      const attributes = { ...getCellBounds(anchor, offset), class: "cell", fill, onclick };
      addShape("rect", attributes, createSvgElement("title", {}, tooltip));
      if (response.getRolloutProbability(anchor, offset) !== undefined) {
        addShape("circle", { cx: getX(anchor + 0.5), cy: getY(offset - 0.5), r: 1.3 });
      }
    }
  }

  // A token that continues a word is prefixed with a hyphen.
  function addTokenLabel(position) {
    const token = position ? response.tokens[position - 1] : "(prompt)";
    const continuesWord =
      position > 1 && /^\p{L}/u.test(token) && /\p{L}$/u.test(response.tokens[position - 2]);
    const transform = `translate(${getX(position + 0.5) + 3} ${baselineY + 8}) rotate(-55)`;
    const text = `${continuesWord ? "-" : ""}${escapeNewlines(token).trim().slice(0, 12)}`;
    const label = addShape("text", { transform, class: "word" }, text);
    label.classList.toggle("hedge", response.hedges.includes(position));
    label.classList.toggle("target", position === response.targetPosition);
  }

  function addProbabilityBar(position) {
    const height = (MARGIN.probabilityBars - 3) * (response.mass[position - 1] ?? 0);
    const bounds = { x: getX(position) + 1, y: baselineY - height, width: cellWidth - 2, height };
    addShape("rect", { ...bounds, class: "probability-bar" });
  }

  // A white stroke under the outline keeps it visible on any cell colour.
  function addCellOutline(anchor, offset, className) {
    const bounds = getCellBounds(anchor, offset);
    addShape("rect", { ...bounds, class: "outline-background" });
    addShape("rect", { ...bounds, class: className });
  }

  function addAxisLabel(text, attributes) {
    addShape("text", { class: "axis", ...attributes }, text);
  }

  for (let anchor = firstAnchor; isVisible(anchor) && anchor <= response.tokens.length; anchor++) {
    if (anchor < response.anchorCount) addCellColumn(anchor);
    addTokenLabel(anchor);
    addProbabilityBar(anchor);
  }
  for (const event of response.events) {
    const className = event === response.selectedEvent ? "diagonal chosen" : "diagonal";
    for (let step = 0; step < event.extent; step++) {
      if (isVisible(event.anchor + step)) {
        addCellOutline(event.anchor + step, event.offset - step, className);
      }
    }
  }
  if (view.anchor !== null) {
    const start = [getX(view.anchor + 0.5), getY(view.offset - 0.5)];
    const end = [getX(response.targetPosition + 0.5), getY(-0.5)];
    addShape("path", { d: `M${start}L${end}V${baselineY + 4}`, class: "pointer" });
    addCellOutline(view.anchor, view.offset, "selected");
  }
  for (let offset = 1; offset <= index.offsets; offset++) {
    if (offset === 1 || offset % 5 === 0) {
      addAxisLabel(offset, { x: MARGIN.left - 5, y: getY(offset - 0.5) + 4 });
    }
  }
  const titleY = getY(index.offsets / 2) - 45;
  addAxisLabel("Tokens ahead, k", { transform: `translate(12 ${titleY}) rotate(-90)` });
  if (response.mass.length) addAxisLabel("next", { x: MARGIN.left - 5, y: baselineY - 2 });

  const height = baselineY + MARGIN.tokenLabels;
  getElement("heatmap").replaceChildren(createSvgElement("svg", { width, height }, ...shapes));
  getElement("key").style.setProperty("--probe-colour", colour);
}

// Loads the explorer's data files. They are scripts, so that the page works without a server.
"use strict";

const loadedFiles = new Map();
const fileRequests = new Map();

// Each data file calls this function with its `name` and `content`.
function received(name, content) {
  loadedFiles.set(name, content);
}

// Returns a promise of the content of the file `name`. After a failure, the next call retries.
function loadFile(name) {
  if (!fileRequests.has(name)) {
    const script = createElement("script", { src: `figures/explorer/${name}.js` });
    const settled = new Promise((resolve) => (script.onload = script.onerror = resolve));
    const request = settled.then(() => {
      script.remove();
      if (loadedFiles.has(name)) return loadedFiles.get(name);
      fileRequests.delete(name);
      throw new Error(`${name}.js did not load.`);
    });
    fileRequests.set(name, request);
    document.head.append(script);
  }
  return fileRequests.get(name);
}

// Combines the file `responseData` with the `events` and the selection of `view`, for one probe.
// Token positions start at 1, and anchor t is the activation after t tokens.
function buildResponse(index, responseData, events, view) {
  const percentages = atob(responseData.cells[view.probe]);
  const rolloutProbabilities = new Map(
    responseData.truth.map(([anchor, offset, probability]) => [`${anchor} ${offset}`, probability]),
  );
  const responseEvents = events.filter((event) => event.response === view.response);
  const containsSelection = ({ anchor, offset, extent }) =>
    anchor + offset === view.anchor + view.offset &&
    (!extent || (view.anchor >= anchor && view.anchor < anchor + extent));
  const hasSelection = view.anchor !== null;
  return {
    ...responseData,
    events: responseEvents,
    selectedEvent: hasSelection ? responseEvents.find(containsSelection) : undefined,
    targetPosition: hasSelection ? view.anchor + view.offset : null,
    // Less than the token count if the probe stops where the response starts to repeat.
    anchorCount: percentages.length / index.offsets,
    getPrediction: (anchor, offset) =>
      percentages.charCodeAt(anchor * index.offsets + offset - 1) / 100,
    getRolloutProbability: (anchor, offset) => rolloutProbabilities.get(`${anchor} ${offset}`),
    getText: (first, last) => responseData.tokens.slice(Math.max(first - 1, 0), last).join(""),
  };
}

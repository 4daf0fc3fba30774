// The details of the selected cell: its prediction, its rollout probability, and the rollouts.
"use strict";

const formatPrediction = (index, prediction) =>
  prediction ? prediction.toFixed(2) : `below ${index.floor}`;

function createEventDescription(index, { kind, anchor, offset, extent }) {
  const link = createTermLink(kind, index.kinds[kind]);
  if (!extent) return [link, ". "];
  const cellsPoint = formatCount(extent, "cell points", "cells point");
  return [link, `: from anchor ${anchor}, ${cellsPoint} at token ${anchor + offset}. `];
}

// `samples` holds [count, segments] pairs. The segments at odd indices are events.
function createRolloutList(index, temperature, samples) {
  const sumCounts = (subset) => subset.reduce((sum, [count]) => sum + count, 0);
  const eventCount = sumCounts(samples.filter(([, segments]) => segments.length > 1));
  const total = formatCount(sumCounts(samples), "rollout");
  const decoding = temperature ? `at temperature ${temperature}` : "with greedy decoding";
  const summary = `${eventCount} of ${total} ${decoding} wrote ${index.words.a_hedge}`;
  const items = samples.map(([count, segments]) => {
    const spans = segments.map((text, segmentIndex) =>
      createElement("span", { class: segmentIndex % 2 ? "hedge" : false }, escapeNewlines(text)),
    );
    return createElement("li", {}, createElement("small", {}, `${count}× `), ...spans);
  });
  const list = createElement("ul", {}, ...items);
  return createElement("details", {}, createElement("summary", {}, summary), list);
}

function createCellStatistics({ index, view }, response) {
  const { anchor, offset } = view;
  const nodes = [];
  function addStatistic(term, label, value) {
    nodes.push(createTermLink(term, label), ": ", createElement("b", {}, value), ". ");
  }

  let prediction = "none, since the response repeats itself by here";
  if (anchor < response.anchorCount) {
    prediction = formatPrediction(index, response.getPrediction(anchor, offset));
  }
  addStatistic("forecast", "Prediction", prediction);
  if (index.grounded) {
    const rolloutProbability = response.getRolloutProbability(anchor, offset) ?? "not measured";
    addStatistic("truth", "Rollout probability", rolloutProbability);
  }
  const targetProbability = response.mass[response.targetPosition - 1];
  if (targetProbability !== undefined) {
    addStatistic("mass", "Next-token probability at the target", targetProbability);
  }
  return nodes;
}

function renderCell(page, response) {
  const { index, view } = page;
  const { anchor, offset } = view;
  const { targetPosition, selectedEvent, getText } = response;
  const createParagraph = (...children) => createElement("p", {}, ...children);
  if (anchor === null) {
    getElement("cell").replaceChildren(createParagraph("Select a cell, a word or an event."));
    getElement("rollouts").replaceChildren();
    return;
  }
  const context = [
    getText(Math.min(anchor, targetPosition - 8), targetPosition - 1),
    getText(targetPosition, targetPosition),
    getText(targetPosition + 1, targetPosition + 5),
  ];
  const eventDescription = selectedEvent ? createEventDescription(index, selectedEvent) : [];
  const anchorLabel = anchor ? `“${escapeNewlines(getText(anchor, anchor)).trim()}”` : "the prompt";
  getElement("cell").replaceChildren(
    createParagraph(...eventDescription, ...createContextNodes(context)),
    createParagraph(
      `After ${anchorLabel} (`,
      createTermLink("anchor", `anchor ${anchor}`),
      `), is the token ${offset} ahead ${index.words.a_hedge}?`,
    ),
    createParagraph(...createCellStatistics(page, response)),
  );

  const rolloutLists = (response.rollouts[anchor] ?? []).map(([temperature, samples]) =>
    createRolloutList(index, temperature, samples),
  );
  const heading = createParagraph(
    createTermLink("rollout", "Rollouts"),
    " from this anchor, which end just past a target:",
  );
  getElement("rollouts").replaceChildren(
    ...(rolloutLists.length ? [heading, ...rolloutLists] : []),
  );
}

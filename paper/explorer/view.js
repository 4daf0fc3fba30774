// The URL fragment stores the view, so that each view has a link and a browser history entry.
"use strict";

// Returns the `view` that `hash` specifies, and a message in `errors` for each invalid parameter.
function parseViewHash(index, hash) {
  const parameters = new URLSearchParams(hash.slice(1));
  const errors = [];

  // `parse` returns undefined for an invalid value.
  function readParameter(name, label, parse, defaultValue) {
    if (!parameters.has(name)) return defaultValue;
    const value = parse(parameters.get(name));
    if (value === undefined) errors.push(`There is no ${label} “${parameters.get(name)}”.`);
    return value ?? defaultValue;
  }
  const createChoiceParser = (choices) => (text) => choices.find((choice) => choice === text);
  const createIndexParser = (choices, convert) => (text) =>
    choices.includes(convert(text)) ? choices.indexOf(convert(text)) : undefined;
  const createIntegerParser = (minimum, maximum) => (text) =>
    /^\d+$/.test(text) && text >= minimum && text <= maximum ? Number(text) : undefined;

  const probeKeys = index.probes.map(({ key }) => key);
  const responseIds = index.responses.map(({ id }) => id);
  const parseThreshold = createIndexParser(index.thresholds, Number);
  const parseKind = createChoiceParser(Object.keys(index.kinds));
  const defaultThresholdIndex = index.thresholds.indexOf(index.threshold);
  const view = {
    response: readParameter("response", "response", createIndexParser(responseIds, String), null),
    probe: readParameter("probe", "probe", createChoiceParser(probeKeys), probeKeys[0]),
    threshold: readParameter(
      "threshold",
      "stored threshold",
      parseThreshold,
      defaultThresholdIndex,
    ),
    kind: readParameter("kind", "kind of event", parseKind, null),
    anchor: readParameter("anchor", "anchor", createIntegerParser(0, Infinity), null),
    offset: readParameter("offset", "offset", createIntegerParser(1, index.offsets), 1),
    pair: readParameter("pair", "pair", createIntegerParser(1, Infinity), null),
    from: readParameter("from", "offset", createIntegerParser(1, Infinity), null),
  };
  return { view, errors };
}

function formatViewHash(index, view) {
  const parameters = {
    ...view,
    response: index.responses[view.response].id,
    threshold: index.thresholds[view.threshold],
    offset: view.anchor === null ? null : view.offset,
  };
  const entries = Object.entries(parameters).filter(([, value]) => value !== null);
  return `#${new URLSearchParams(entries)}`;
}

const getEventSelection = ({ response, anchor, offset }) => ({ response, anchor, offset });

// If `view` has no response, selects the paper's example or the first of `events` of its kind.
function applyViewDefaults(index, events, view) {
  const kind = view.kind ?? "hit";
  if (view.response !== null) return { ...view, kind };
  const showsExample = view.probe === index.probes[0].key && kind === "hit" && index.example;
  const defaultEvent = showsExample ? index.example : events.find((event) => event.kind === kind);
  if (!defaultEvent) return { ...view, kind, response: 0, anchor: null };
  return { ...view, kind, ...getEventSelection(defaultEvent) };
}

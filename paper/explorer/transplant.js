// Activation patching for one prompt pair: the event's probability with and without the patch.
"use strict";

const computeLogOdds = (probability) => Math.log(probability / (1 - probability));
const formatPercent = (share) => `${Number((100 * share).toPrecision(2))}%`;

function initializePatching(page, { pairs, offsets }) {
  const pairSelect = getElement("pair");
  const offsetSelect = getElement("from");
  const createPairOption = ({ question, sides }, pairIndex) =>
    createOption(pairIndex + 1, `${pairIndex + 1}. ${question} ${sides[0].cue}`);
  pairSelect.replaceChildren(...pairs.map(createPairOption));
  offsetSelect.replaceChildren(
    ...offsets.map((offset) => createOption(offset, `${offset} or more tokens before the choice`)),
  );
  pairSelect.onchange = offsetSelect.onchange = () =>
    page.navigate({ pair: Number(pairSelect.value), from: Number(offsetSelect.value) });
  getElement("transplant").hidden = false;
}

// Returns an error message for each of `view.pair` and `view.from` that is not in the data.
function renderPatching({ index, view }, { pairs, offsets, shares }) {
  const pair = pairs[view.pair - 1] ?? pairs[0];
  const offsetIndex = Math.max(offsets.indexOf(view.from), 0);
  getElement("pair").value = pairs.indexOf(pair) + 1;
  getElement("from").value = offsets[offsetIndex];

  // In the data file, `alone` is the unpatched probability and `given` the patched one by offset.
  const maxProbability = Math.max(...pair.sides.flatMap(({ alone, given }) => [alone, ...given]));
  function createBar(label, probability) {
    const fill = createElement("i", { style: `width: ${(80 * probability) / maxProbability}%` });
    const value = createElement("span", {}, fill, ` ${formatPercent(probability)}`);
    return createElement("div", { class: "bar" }, createElement("span", {}, label), value);
  }
  const sideNodes = pair.sides.flatMap(({ cue, alone, given }) => [
    createElement("p", {}, `${pair.question} `, createElement("b", {}, cue)),
    createBar("Unpatched", alone),
    createBar("Patched", given[offsetIndex]),
  ]);
  const [first, second] = pair.sides.map(({ alone, given }) => ({
    unpatched: computeLogOdds(alone),
    patched: computeLogOdds(given[offsetIndex]),
  }));
  const cueEffect = first.unpatched - second.unpatched;
  const patchEffect = (first.unpatched - first.patched + second.patched - second.unpatched) / 2;
  const forcedPrefix = createElement("i", {}, `${escapeNewlines(pair.leadIn)} …`);
  getElement("moved").replaceChildren(
    createElement("p", {}, "Both responses begin: ", forcedPrefix),
    createElement("p", {}, `The probability that ${index.words.a_hedge} comes next:`),
    ...sideNodes,
    createElement(
      "p",
      {},
      `Here the cue changes the log-odds by ${cueEffect.toFixed(2)}, `,
      `and the patch moves ${patchEffect.toFixed(2)}. `,
      `Single pairs vary widely. Over all ${pairs.length}, `,
      `the patch moves ${formatPercent(shares[offsetIndex])} of the cue’s effect.`,
    ),
  );

  const errors = [];
  if (view.pair > pairs.length) errors.push(`There is no pair “${view.pair}”.`);
  if (view.from !== null && !offsets.includes(view.from)) {
    errors.push(`No activations were patched from “${view.from}”.`);
  }
  return errors;
}

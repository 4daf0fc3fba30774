// The entry point. Connects the URL fragment, the controls and the keyboard to the renderers.
"use strict";

const page = { index: null, view: null, response: null, navigate };
let latestRenderId = 0; // a render stops if a newer one starts while it awaits a download

// Applies `changes` to the view. With `replace`, no history entry is added.
function navigate(changes, { replace = false, scroll = false } = {}) {
  const hash = formatViewHash(page.index, { ...page.view, ...changes });
  if (replace) history.replaceState(null, "", hash);
  else history.pushState(null, "", hash);
  renderPage({ scroll });
}

function setStatus(...children) {
  getElement("status").replaceChildren(...children);
}

// Hides the previous response while the file `name` downloads.
function loadFileWithStatus(name) {
  if (!loadedFiles.has(name)) {
    getElement("answer").hidden = true;
    setStatus("Loading…");
  }
  return loadFile(name);
}

// If `scroll` is true, scrolls to the selection. If it is "link", to the section that the URL names.
async function renderPage({ scroll = false } = {}) {
  const renderId = ++latestRenderId;
  try {
    page.index ??= initializeControls(await loadFileWithStatus("index"));
    const { index } = page;
    // A fragment without parameters is a link to a glossary term, and keeps the current view.
    const isTermLink = /^#[^=]+$/.test(location.hash);
    const hash = isTermLink && page.view ? formatViewHash(index, page.view) : location.hash;
    const { view: requestedView, errors } = parseViewHash(index, hash);
    const eventsFile = `events-${requestedView.probe}-${requestedView.threshold}`;
    const events = await loadFileWithStatus(eventsFile);
    if (renderId !== latestRenderId) return;
    page.view = applyViewDefaults(index, events, requestedView);
    renderControls(page);
    renderFinder(page, events);
    const responseData = await loadFileWithStatus(`answer-${page.view.response}`);
    if (renderId !== latestRenderId) return;
    if (page.view.anchor >= Math.max(responseData.tokens.length, 1)) {
      errors.push(`This response has no anchor “${page.view.anchor}”.`);
      page.view.anchor = null;
    }
    renderResponse(buildResponse(index, responseData, events, page.view));
    setStatus();
    if (index.pairs) {
      const patchingData = await loadFile("pairs");
      if (renderId !== latestRenderId) return;
      if (getElement("transplant").hidden) initializePatching(page, patchingData);
      errors.push(...renderPatching(page, patchingData));
    }
    if (errors.length) setStatus(`${errors.join(" ")} The controls say what is shown instead.`);
    if (scroll && errors.length) {
      getElement("status").scrollIntoView({ block: "nearest" });
    } else if (scroll === "link" && requestedView.pair) {
      getElement("transplant").scrollIntoView();
    } else if (scroll && hash === location.hash && hash.includes("=")) {
      getElement("selection").scrollIntoView({ block: "nearest" });
    }
    getElement("root").dataset.shown = formatViewHash(index, page.view);
  } catch (error) {
    if (renderId !== latestRenderId) return;
    const onclick = () => renderPage({ scroll });
    const retryButton = createElement("button", { type: "button", onclick }, "Try again");
    setStatus(`${error.message} `, retryButton);
    getElement("status").scrollIntoView({ block: "nearest" });
  }
}

function renderResponse(response) {
  page.response = response;
  getElement("answer").hidden = false;
  renderText(page, response);
  renderHeatmap(page, response);
  renderCell(page, response);
  highlightSelectedEvent(response.selectedEvent);
}

function renderControls({ index, view }) {
  getElement("response").value = view.response;
  getElement("probe").value = view.probe;
  getElement("threshold").value = view.threshold;
  getElement("threshold").setAttribute("aria-valuetext", index.thresholds[view.threshold]);
  getElement("threshold-value").textContent = index.thresholds[view.threshold];
}

function handleKeyDown(keyEvent) {
  const { index, view, response } = page;
  const steps = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
  if (!response || keyEvent.target.matches("input, select") || keyEvent.altKey) return;
  if (keyEvent.key === "Escape" && view.anchor !== null) navigate({ anchor: null });
  if (!Object.hasOwn(steps, keyEvent.key)) return;
  keyEvent.preventDefault();
  const [anchorStep, offsetStep] = steps[keyEvent.key];
  const clamp = (value, minimum, maximum) => Math.max(Math.min(value, maximum), minimum);
  const currentAnchor = view.anchor ?? heatmapWindow.firstAnchor;
  const anchor = clamp(currentAnchor + anchorStep, 0, response.tokens.length - 1);
  const offset = clamp(view.offset + offsetStep, 1, index.offsets);
  navigate({ anchor, offset }, { replace: true, scroll: true });
}

function handleResize() {
  if (page.response && !getElement("answer").hidden) renderHeatmap(page, page.response);
}

// Fills the page's placeholders and controls from `index`, and returns `index`.
function initializeControls(index) {
  const { words } = index;
  for (const placeholder of document.querySelectorAll("[data-word]")) {
    placeholder.textContent = words[placeholder.dataset.word];
  }
  const features = [...index.probes.map(({ key }) => key), ...Object.keys(words)];
  if (index.grounded) features.push("grounding");
  if (index.hasRollouts) features.push("rollouts");
  for (const section of document.querySelectorAll("[data-needs]")) {
    section.hidden = !features.includes(section.dataset.needs);
  }
  getElement("root").style.setProperty("--event-colour", index.hedgeColour);
  const responseOptions = index.responses.map(({ id, prompt, hedges }, responseIndex) => {
    const eventCount = formatCount(hedges, words.hedge, words.hedges);
    return createOption(responseIndex, `${id} (${eventCount}) ${prompt}`);
  });
  getElement("response").append(...responseOptions);
  getElement("probe").append(...index.probes.map(({ key, name }) => createOption(key, name)));
  getElement("threshold").max = index.thresholds.length - 1;
  getElement("response").onchange = ({ target }) =>
    navigate({ response: Number(target.value), anchor: null });
  getElement("probe").onchange = ({ target }) => navigate({ probe: target.value });
  getElement("threshold").oninput = ({ target }) =>
    navigate({ threshold: Number(target.value) }, { replace: true });
  getElement("filter").oninput = getElement("order").onchange = () => renderPage();
  getElement("root").onkeydown = handleKeyDown;
  addEventListener("resize", handleResize);
  return index;
}

addEventListener("hashchange", () => renderPage({ scroll: "link" }));
// Rendering waits for Quarto's layout, which determines the scroll position of the selection.
addEventListener("load", () => renderPage({ scroll: "link" }));

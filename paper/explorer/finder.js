// The table of event counts by kind, and the event list.
"use strict";

// The settings that the list was last rendered with. Rendering resets its scroll position and focus.
let renderedListKey = null;

function renderTotals(page, events) {
  const { index, view } = page;
  const { totals } = index.probes.find(({ key }) => key === view.probe);
  const rows = Object.entries(index.kinds).map(([kind, name]) => {
    const kindEvents = events.filter((event) => event.kind === kind);
    const selection = kindEvents.length ? getEventSelection(kindEvents[0]) : {};
    const radio = createElement("input", { type: "radio", name: "kind", value: kind });
    radio.checked = kind === view.kind;
    radio.onchange = () => page.navigate({ kind, ...selection });
    const header = createElement("th", {}, createElement("label", {}, radio, ` ${name}`));
    const counts = [kindEvents.length, totals[kind] ?? "–"];
    return createElement(
      "tr",
      {},
      header,
      ...counts.map((count) => createElement("td", {}, count)),
    );
  });
  const table = getElement("totals");
  const hadFocus = table.contains(document.activeElement);
  table.replaceChildren(...rows);
  if (hadFocus) table.querySelector(":checked").focus({ preventScroll: true });
}

function createEventLink(page, event, ...children) {
  const selection = getEventSelection(event);
  const onclick = (clickEvent) => {
    if (clickEvent.ctrlKey || clickEvent.metaKey || clickEvent.shiftKey) return;
    clickEvent.preventDefault();
    page.navigate(selection, { scroll: true });
  };
  const href = formatViewHash(page.index, { ...page.view, ...selection });
  return Object.assign(createElement("a", { href, onclick }, ...children), { event });
}

const formatEventSpan = ({ anchor, offset, extent }) =>
  extent ? `${anchor}→${anchor + offset}` : `token ${anchor + offset}`;

function renderEventList(page, events) {
  const { index, view } = page;
  const query = getElement("filter").value.trim().toLowerCase();
  const getResponseId = (event) => index.responses[event.response].id;
  const matchesQuery = (event) =>
    `${getResponseId(event)} ${event.context.join("")}`.toLowerCase().includes(query);
  const matchingEvents = events.filter((event) => event.kind === view.kind && matchesQuery(event));
  const comparators = {
    clearest: () => 0, // the order of the data file
    furthest: (a, b) => b.offset - a.offset,
    written: (a, b) => a.response - b.response || a.anchor - b.anchor,
  };
  const items = matchingEvents.sort(comparators[getElement("order").value]).map((event) => {
    const details = [getResponseId(event), formatEventSpan(event)];
    if (event.extent) details.push(formatCount(event.extent, "cell"));
    const caption = createElement("small", {}, details.join(", "));
    const link = createEventLink(page, event, ...createContextNodes(event.context), caption);
    return createElement("li", {}, link);
  });
  if (!items.length) items.push(createElement("li", {}, "There are none."));
  getElement("events").replaceChildren(...items);
}

function renderFinder(page, events) {
  const { probe, threshold, kind } = page.view;
  const controlValues = [getElement("filter").value, getElement("order").value];
  const listKey = JSON.stringify([probe, threshold, kind, ...controlValues]);
  if (listKey !== renderedListKey) {
    renderedListKey = listKey;
    renderTotals(page, events);
    renderEventList(page, events);
  }
}

// Marks the link of `selectedEvent` as current, and scrolls the list to it if it is out of view.
function highlightSelectedEvent(selectedEvent) {
  const list = getElement("events");
  for (const link of list.querySelectorAll("a")) {
    link.setAttribute("aria-current", link.event === selectedEvent);
    const top = link.event === selectedEvent ? link.offsetTop - list.scrollTop : 0;
    if (top < 0 || top > list.clientHeight - 20) list.scrollTop = link.offsetTop;
  }
}

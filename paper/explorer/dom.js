// DOM helpers. Model output enters the page only as text nodes.
"use strict";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

const getElement = (name) => document.getElementById(`explorer-${name}`);

// A function in `attributes` becomes an event handler, and a value of false is omitted.
function populateNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

const createElement = (tag, attributes = {}, ...children) =>
  populateNode(document.createElement(tag), attributes, children);
const createSvgElement = (tag, attributes = {}, ...children) =>
  populateNode(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
const createOption = (value, label) => createElement("option", { value }, label);
const createTermLink = (name, label) => createElement("a", { href: `#term-${name}` }, label);
const escapeNewlines = (text) => text.replaceAll("\n", "¶");
const formatCount = (count, singular, plural = `${singular}s`) =>
  `${count} ${count === 1 ? singular : plural}`;

// Returns the nodes of a highlighted `token` in its context. Its leading space is not highlighted.
function createContextNodes([before, token, after]) {
  const label = escapeNewlines(token).trim() || "(the end)";
  const leadingSpace = token.startsWith(" ") ? " " : "";
  const mark = createElement("mark", { class: "target" }, label);
  return ["…", escapeNewlines(before), leadingSpace, mark, escapeNewlines(after), "…"];
}

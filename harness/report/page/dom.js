// What the other scripts share. Text enters the page only as text nodes and attribute values.

const data = JSON.parse(document.getElementById("data").textContent);
const tip = document.getElementById("tip");

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const picture = (index, alt) => html("img", { src: data.pictures[index], alt });
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

// Throughout, an error of null is NaN or infinite, and so the worst there is.
function number(value) {
  if (value === null || !Number.isFinite(value)) return "not finite";
  const rounded = Number(value.toPrecision(3));
  const plain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e6);
  return plain ? String(rounded) : rounded.toExponential().replace("+", "");
}

// A browser would break 2e-5 at its hyphen, and any number in a narrow column.
function keepNumbersWhole(root) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const texts = [];
  while (walker.nextNode()) texts.push(walker.currentNode);
  for (const text of texts.filter((text) => !text.parentNode.closest("pre, svg, button, th > div, .token, .number"))) {
    const parts = text.data.split(/(-?\d[\d,.]{0,14}(?:e[-+]?\d{1,3})?)/);
    if (parts.length > 1) text.replaceWith(...parts.map((part, at) => (at % 2 ? html("data", { class: "number", value: part }, part) : part)));
  }
  return root;
}

const isOver = (error, allowed) => error === null || (allowed != null && error > allowed);

const LEVELS = [0.1, 1, 10, 100];
const unitOf = (result) => (result.pools ? "" : "nats");

function level(error, allowed) {
  if (error === null) return "level-4";
  if (error === undefined || allowed == null) return "level-none";
  return `level-${LEVELS.filter((times) => error > times * allowed).length}`;
}

function legend(result) {
  const allowed = result.allowed.worst;
  if (allowed == null) return null;
  const names = [...LEVELS.map((times) => `≤ ${number(times * allowed)}${times === 1 ? " (allowed)" : ""}`), "more, or not finite"];
  return html(
    "p",
    { class: "legend" },
    names.map((name, index) => html("span", { class: `level-${index}` }, name)),
    html("small", {}, unitOf(result)),
  );
}

function showTip(box, ...content) {
  tip.replaceChildren(...content);
  tip.hidden = false;
  placeTip(box);
}

function placeTip(box) {
  // Measured at the left edge, where it has room to take its full width.
  tip.style.left = "0";
  const { offsetWidth: width, offsetHeight: height } = tip;
  const fitsBelow = box.bottom + height + 16 < innerHeight;
  tip.style.left = `${Math.max(4, Math.min(box.left, document.documentElement.clientWidth - width - 8))}px`;
  tip.style.top = `${Math.max(4, fitsBelow ? box.bottom + 8 : box.top - height - 8)}px`;
}

function hideTip() {
  tip.hidden = true;
}

// When the pointer leaves something, as it does when a finger lifts or the page scrolls under a mouse at rest,
// the tip goes back to the token that has the focus.
function restoreTip() {
  const token = document.querySelector(".token:focus");
  const box = token?.getBoundingClientRect();
  if (token && !tip.hidden && box.bottom > 0 && box.top < innerHeight) token.dispatchEvent(new Event("describe"));
  else hideTip();
}

// Fills `parent` a page at a time, and gives the button that adds the next page.
function paged(parent, items, size, build) {
  let shown = 0;
  const button = html("button", { class: "control more", click: () => showUpTo(shown + 4 * size) });
  function showUpTo(end) {
    parent.append(...items.slice(shown, end).map(build));
    shown = Math.max(shown, Math.min(end, items.length));
    button.textContent = `Show more (${(items.length - shown).toLocaleString("en")} left)`;
    button.hidden = shown === items.length;
  }
  showUpTo(size);
  return { button, showUpTo };
}

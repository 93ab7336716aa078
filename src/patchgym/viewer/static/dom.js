// All text reaches the page through these functions, as text nodes. Nothing is parsed as HTML.

const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(3).filter((child) => child || child === 0);

function fill(element, ...children) {
  element.replaceChildren(...present(children));
  return element;
}

/** `h("div.card", ...children)`. Children that are null, false or "" are left out. */
function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return fill(element, ...children);
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return fill(element, ...children);
}

const withProps = Object.assign;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;
const distinct = (values) => [...new Set(values)];
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
const words = (name) => String(name).replaceAll("_", " ");
const percent = (share) => `${Math.round(100 * share)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** An id that wraps between its parts, so that the part that differs stays whole. */
const breakable = (id) => id.split(/(?<=\.|__)/).flatMap((part) => [part, h("wbr")]);

function figure(value) {
  const size = Math.abs(value);
  if (size && size < 0.001) return value.toExponential(1).replace(".0", "");
  return size >= 1000 ? Math.round(value).toLocaleString("en") : String(+value.toPrecision(3));
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

/** Its content is made only when it is first opened. */
function folded(title, content, open = false) {
  const fold = withProps(h("details", h("summary", title), open && content()), { open });
  fold.ontoggle = () => fold.open && fold.children.length === 1 && fold.append(content());
  return fold;
}

/** A key handler that calls `move` with -1 or 1. */
const onArrows = (move, back = "ArrowLeft", on = "ArrowRight") => (event) => {
  const by = { [back]: -1, [on]: 1 }[event.key];
  if (!by || event.altKey || event.metaKey) return;
  event.preventDefault();
  move(by);
};

/** Scrolls the pane to the element, and never the page. */
function reveal(element, pane) {
  const [inner, outer] = [element, pane].map((each) => each.getBoundingClientRect());
  pane.scrollTop += Math.min(inner.top - outer.top, 0) + Math.max(inner.bottom - outer.bottom, 0);
}

function openSheet(title, ...body) {
  const sheet = byId("sheet");
  const close = withProps(h("button", "Close"), { onclick: closeSheet });
  fill(sheet, h("div.sheet-head", h("h2", title), close), h("div.sheet-body", ...body));
  if (!sheet.open) sheet.showModal();
  close.focus({ preventScroll: true });
  [sheet.scrollTop, sheet.onkeydown] = [0, null];
}

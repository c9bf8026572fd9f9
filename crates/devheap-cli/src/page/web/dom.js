// Elements, and the parts that both pages have. A string only ever becomes a text node.

/** @typedef {Node | string | null | undefined | false} Child */
/**
 * @typedef {{file: string, tone: string, headline: string, details: string[], warnings: string[],
 *   figures: string[][], text: string}} Summary
 */

const main = document.querySelector("main");
const tooltip = document.getElementById("tooltip");
const data = JSON.parse(document.getElementById("data").textContent);

/**
 * As `el("p.note", "Text")`.
 * @type {(name: string, ...children: (Child | Child[])[]) => HTMLElement}
 */
function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of children.flat()) {
    if (child) element.append(typeof child === "string" ? visible(child) : child);
  }
  return element;
}

/** @type {(label: Child | Child[], onclick: () => void, name?: string) => HTMLElement} */
const button = (label, onclick, name = "button") => Object.assign(el(name, label), { onclick });

/**
 * One choice of several.
 * @type {(labels: string[], choose: (index: number) => void) => HTMLElement}
 */
function choice(labels, choose) {
  const press = (chosen) => buttons.forEach((each, index) => (each.ariaPressed = String(index === chosen)));
  const buttons = labels.map((label, index) => button(label, () => (press(index), choose(index))));
  press(0);
  return el("div.buttons", buttons);
}

/** @type {(id: string, title: string, tools: Child[], ...children: (Child | Child[])[]) => HTMLElement} */
const section = (id, title, tools, ...children) =>
  Object.assign(el("section", el("div.title", el("h2", title), tools), ...children), { id });

/**
 * `color` names a property in the style sheet.
 * @type {(color: string) => HTMLElement}
 */
function swatch(color) {
  const element = el("span.swatch");
  element.style.background = `var(--${color})`;
  return element;
}

/**
 * `shape` is a class of the style sheet.
 * @type {(entries: {color: string, label: string, shape?: string}[]) => HTMLElement}
 */
const legend = (entries) =>
  el(
    "div.legend",
    entries.map(({ color, label, shape = "area" }) => el(`span.${shape}`, swatch(color), label)),
  );

/** @type {(text: string) => HTMLElement} */
const preformatted = (text) =>
  el(
    "pre",
    text
      .trimEnd()
      .split("\n")
      .map((line) => el("div", line || " ")),
  );

/** @type {(summary: Summary) => HTMLElement} */
function verdict({ file, tone, headline, details, warnings, figures, text }) {
  document.title = `${visible(file)} · devheap`;
  const setting = text.split("\n\n")[0].split("\n");
  return el(
    "header",
    el("p.file", el("b", "devheap"), file),
    el(
      `div.verdict.${tone}`,
      el("h1", headline),
      details.map((detail) => el("p", detail)),
    ),
    warnings.map((warning) => el("p.warning", warning)),
    el(
      "dl.figures",
      figures.map(([label, value, remark]) =>
        el("div", el("dt", label), el("dd", value), el("dd.note", remark)),
      ),
    ),
    el("p.note", setting.join(" · ")),
  );
}

/** @type {(summary: Summary) => HTMLElement} */
const allFigures = ({ text }) => el("details.all", el("summary", "The report as text"), preformatted(text));

/**
 * A title, then labels with values.
 * @typedef {[string, ...string[][]]} Tip
 */

/** @type {(tip?: Tip, point?: {clientX: number, clientY: number}) => void} */
function showTip(tip, point) {
  const { clientWidth, clientHeight } = document.documentElement;
  tooltip.hidden = !tip || point.clientY < 0 || point.clientY > clientHeight;
  if (tooltip.hidden) return;
  const [title, ...rows] = tip;
  const contents = el(
    "div",
    el("b", title),
    rows.map(([label, value]) => el("div", el("span", label), el("span", value))),
  );
  // A screen reader speaks every change.
  if (!contents.isEqualNode(tooltip.firstChild)) tooltip.replaceChildren(contents);
  const beside = (at, extent, room) => Math.max(0, at + 14 + extent > room ? at - 14 - extent : at + 14);
  tooltip.style.left = `${beside(point.clientX, tooltip.offsetWidth, clientWidth)}px`;
  tooltip.style.top = `${beside(point.clientY, tooltip.offsetHeight, clientHeight)}px`;
}

/**
 * Shows the parts, and is busy until their charts are drawn.
 * @type {(parts: Child[]) => void}
 */
function show(parts) {
  main.replaceChildren(...parts.filter(Boolean));
  requestAnimationFrame(() => requestAnimationFrame(() => (main.ariaBusy = "false")));
}

// Moving about a page's charts with a mouse, fingers or keys.

/** How far from an item, in pixels, a tap still finds it. */
const FINGER_REACH = 12;

/** A finger that moves less than this many pixels has tapped. */
const TAP_SLOP = 8;

/** Going to the peak shows at most this share of the time. */
const AROUND_PEAK = 1 / 50;

/**
 * Text in which the names of keys stand in square brackets.
 * @type {(text: string) => Child[]}
 */
const withKeys = (text) => text.split(/[[\]]/).map((part, index) => (index % 2 ? el("kbd", part) : part));

/** @type {(wheelHelp: string) => HTMLElement} */
function help(wheelHelp) {
  const mouse = `Point at a chart for details. Drag to pan, and scroll with [Ctrl] or [⌘] to zoom. ${wheelHelp}`;
  const touch = "Tap a chart for details. Drag to pan, and pinch to zoom.";
  const keys =
    "[Tab] leads to a chart. There [←] [→] [↑] [↓] select, and with [Shift] they pan. " +
    "[+] and [-] zoom, [P] goes to the peak and [0] resets.";
  const lines = [el("p.mouse", withKeys(mouse)), el("p.touch", touch), el("p", withKeys(keys))];
  return Object.assign(el("div.note", lines), { id: "help" });
}

/** The charts of one page, which reset and go to the peak together. */
class ChartGroup {
  /**
   * @param {Chart[]} charts
   * @param {BytesChart} peakChart The one that describes the peak.
   * @param {number} peak Its time.
   */
  constructor(charts, peakChart, peak) {
    Object.assign(this, { charts, peakChart, peak });
    for (const chart of charts) {
      this.listenToKeys(chart);
      listenToWheel(chart);
      listenToPointers(chart);
      chart.canvas.ondblclick = () => this.reset();
    }
  }

  /**
   * The charts' sections, under buttons that stay in sight.
   * @param {Child[]} sections
   * @param {string} wheelHelp What else the wheel does on this page.
   */
  around(sections, wheelHelp = "") {
    const buttons = [button("Go to the peak", () => this.goToPeak()), button("Reset", () => this.reset())];
    return el("div.charts", el("div.toolbar", el("div.buttons", buttons)), help(wheelHelp), sections);
  }

  reset() {
    Chart.dismiss();
    this.charts.flatMap((chart) => chart.axes).forEach((axis) => axis.reset());
  }

  /** @param {Chart} describer */
  goToPeak(describer = this.peakChart) {
    // A map that ends where devheap ran out may not reach the peak.
    const charts = this.charts.filter(({ time }) => this.peak < time.len);
    for (const { time, vertical } of charts) {
      time.centre(this.peak, Math.min(time.span, time.len * AROUND_PEAK));
      vertical?.reset();
    }
    const chart = charts.includes(describer) ? describer : this.peakChart;
    chart.canvas.scrollIntoView({ block: "nearest" });
    chart.select(chart.itemNear(this.peak));
  }

  /** @param {Chart} chart */
  listenToKeys(chart) {
    const arrow = (across, up) => (event) => {
      if (!event.shiftKey) return chart.step(across, up);
      chart.axes.forEach((axis, index) => axis.pan(0.2 * [across, up][index]));
    };
    const actions = {
      "+": () => chart.zoom(0.5),
      "=": () => chart.zoom(0.5),
      "-": () => chart.zoom(2),
      0: () => this.reset(),
      p: () => this.goToPeak(chart),
      P: () => this.goToPeak(chart),
      ArrowLeft: arrow(-1, 0),
      ArrowRight: arrow(1, 0),
      // Where a chart has nothing above or below, these scroll the page.
      ...(chart.hasRows && { ArrowUp: arrow(0, 1), ArrowDown: arrow(0, -1) }),
    };
    chart.canvas.onkeydown = (event) => {
      if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      actions[event.key](event);
    };
  }
}

/**
 * The wheel alone scrolls the page. Browsers report a pinch on a touchpad as the wheel with Ctrl.
 * @type {(chart: Chart) => void}
 */
function listenToWheel(chart) {
  const { time, vertical } = chart;
  chart.canvas.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    // A pinch comes in many small turns, and a mouse's notch in one of about 100 pixels.
    const turn = clamp((event.deltaY || event.deltaX) * (event.deltaMode ? 30 : 1), -40, 40);
    const [factor, [x, y]] = [Math.exp(turn / 100), chart.place(event)];
    if (x >= 0 || !vertical) time.zoom(factor, Math.max(x, 0) / chart.width);
    if (!event.shiftKey) vertical?.zoom(factor, 1 - y / chart.height);
    chart.hover(event);
  };
}

/**
 * The middle of some points, and their mean distance from it.
 * @type {(points: number[][]) => {x: number, y: number, spread: number}}
 */
function grip(points) {
  const mean = (measure) => total(points.map(measure)) / points.length;
  const [x, y] = [mean((point) => point[0]), mean((point) => point[1])];
  return { x, y, spread: mean((point) => Math.hypot(point[0] - x, point[1] - y)) };
}

/**
 * A mouse hovers and drags. Fingers tap, drag and pinch.
 * @type {(chart: Chart) => void}
 */
function listenToPointers(chart) {
  const { canvas, time, vertical } = chart;
  /** The places of the pointers that are down. */
  const held = new Map();
  let travelled = 0;
  canvas.onpointerdown = (event) => {
    travelled = held.size === 0 ? 0 : Infinity;
    held.set(event.pointerId, chart.place(event));
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (event.pointerType !== "touch") chart.hover(event);
    if (!held.has(event.pointerId)) return;
    const before = grip([...held.values()]);
    const after = grip([...held.set(event.pointerId, chart.place(event)).values()]);
    travelled += Math.hypot(after.x - before.x, after.y - before.y);
    if (before.spread > 0 && after.spread > 0) {
      time.zoom(before.spread / after.spread, before.x / chart.width);
      vertical?.zoom(before.spread / after.spread, 1 - before.y / chart.height);
    }
    time.pan((before.x - after.x) / chart.width);
    // One finger that moves up or down scrolls the page.
    if (event.pointerType !== "touch" || held.size > 1) vertical?.pan((after.y - before.y) / chart.height);
  };
  canvas.onpointerup = (event) => {
    const isTap = event.pointerType !== "mouse" && travelled < TAP_SLOP;
    if (isTap) chart.select(chart.itemUnder(event, FINGER_REACH));
  };
  canvas.onlostpointercapture = (event) => held.delete(event.pointerId);
  canvas.onpointerleave = () => chart.pointer && Chart.dismiss();
}

/**
 * A selection outlasts a press on its own section's buttons, which zoom around it.
 * @type {(event: Event) => void}
 */
function dismissFromOutside({ target }) {
  if (!Chart.active?.element.closest("section").contains(target)) Chart.dismiss();
}

addEventListener("pointerdown", dismissFromOutside);
addEventListener("focusin", dismissFromOutside);
addEventListener("keydown", (event) => event.key === "Escape" && Chart.dismiss());
addEventListener("scroll", () => Chart.active?.showCurrent());

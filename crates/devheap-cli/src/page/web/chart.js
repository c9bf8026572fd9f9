// A canvas over a time axis, with zoom, pan and hover. A subclass supplies `paint` and `tipAt`.

const MARGIN = { left: 84, right: 12, top: 8, bottom: 24 };

/** @type {(name: string) => string} */
const color = (name) => getComputedStyle(main).getPropertyValue(`--${name}`);

/**
 * Lines across a chart at some times.
 * @typedef {{times: ArrayLike<number>, color: string, label: string}} Marks
 */

class Chart {
  /**
   * @param {string} description For those who cannot see it.
   * @param {Axis} time
   * @param {Axis} [vertical] A second axis that zooms.
   */
  constructor(description, time, vertical) {
    Object.assign(this, { time, vertical, axes: vertical ? [time, vertical] : [time] });
    this.canvas = Object.assign(el("canvas"), { tabIndex: 0, role: "img", ariaLabel: description });
    this.pen = this.canvas.getContext("2d");
    this.redraw = () => (this.frame ||= requestAnimationFrame(() => this.draw()));
    this.axes.forEach((axis) => axis.addEventListener("change", this.redraw));
    new ResizeObserver(() => this.draw()).observe(this.canvas);
    // The style sheet gives the canvas a transition of its colour, which ends when the theme changes.
    this.canvas.ontransitionend = this.redraw;
    this.listen();
  }

  /** The range in view, and the buttons that change it. */
  controls() {
    const range = el("span.note.range");
    const { time } = this;
    const update = () =>
      (range.textContent = `${time.label(Math.round(time.from))} – ${time.label(Math.round(time.to))}`);
    time.addEventListener("change", update);
    update();
    const zoom = (label, factor) => button(label, () => this.zoom(factor));
    return [range, el("div.buttons", zoom("Zoom in", 0.5), zoom("Zoom out", 2), zoom("Reset", Infinity))];
  }

  /** @param {number} factor */
  zoom(factor) {
    this.axes.forEach((axis) => axis.zoom(factor));
  }

  listen() {
    const { canvas, time, vertical } = this;
    const shares = (event) => [
      (event.offsetX - MARGIN.left) / this.width,
      1 - (event.offsetY - MARGIN.top) / this.height,
    ];
    let held;
    canvas.onwheel = (event) => {
      const turn = (event.deltaY || event.deltaX) * (event.deltaMode ? 30 : 1);
      // With nothing left to zoom out of, the page scrolls.
      if (turn > 0 && this.axes.every((axis) => axis.isWhole)) return;
      event.preventDefault();
      const [across, up] = shares(event);
      if (across >= 0 || !vertical) time.zoom(1.003 ** turn, Math.max(across, 0));
      if (!event.shiftKey) vertical?.zoom(1.003 ** turn, up);
      showTip();
    };
    canvas.onpointerdown = (event) => {
      held = shares(event);
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onlostpointercapture = () => (held = undefined);
    canvas.onpointermove = (event) => {
      const at = shares(event);
      if (held) {
        this.axes.forEach((axis, index) => axis.pan(held[index] - at[index]));
        held = at;
      }
      const hovers = !held && at.every((share) => share >= 0 && share < 1);
      showTip(hovers ? this.tipAt(time.from + at[0] * time.span, at[0], 1 - at[1]) : undefined, event);
    };
    canvas.onpointerleave = () => showTip();
    canvas.ondblclick = () => this.zoom(Infinity);
    const keys = {
      "+": () => this.zoom(0.5),
      "-": () => this.zoom(2),
      0: () => this.zoom(Infinity),
      ArrowLeft: () => time.pan(-0.2),
      ArrowRight: () => time.pan(0.2),
      ArrowUp: vertical && (() => vertical.pan(0.2)),
      ArrowDown: vertical && (() => vertical.pan(-0.2)),
    };
    canvas.onkeydown = (event) => {
      if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      keys[event.key]();
    };
  }

  draw() {
    const { canvas, pen } = this;
    this.frame = 0;
    this.width = canvas.clientWidth - MARGIN.left - MARGIN.right;
    this.height = canvas.clientHeight - MARGIN.top - MARGIN.bottom;
    if (this.width < 2 || this.height < 2) return;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.translate(MARGIN.left, MARGIN.top);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle", textAlign: "center" });
    for (const tick of this.time.ticks(this.width / 100)) {
      const [label, x] = [this.time.label(tick), this.x(tick)];
      this.fill("faint", x, this.height, 1, 4);
      this.write(
        label,
        Math.min(x, this.width + MARGIN.right - pen.measureText(label).width / 2),
        this.height + 14,
      );
    }
    this.fill("faint", 0, this.height, this.width, 1);
    this.paint();
  }

  /** @param {number} time */
  x(time) {
    return ((time - this.time.from) / this.time.span) * this.width;
  }

  /**
   * @param {string} name
   * @param {...number} rectangle
   */
  fill(name, ...rectangle) {
    this.pen.fillStyle = color(name);
    this.pen.fillRect(...rectangle);
  }

  /**
   * @param {string} text
   * @param {number} x
   * @param {number} y
   */
  write(text, x, y, align = "center", name = "muted") {
    Object.assign(this.pen, { fillStyle: color(name), textAlign: align });
    this.pen.fillText(visible(text), x, y);
  }

  /**
   * Skips marks that would crowd the one before.
   * @param {Marks[]} marks
   */
  mark(marks) {
    for (const { times, color: name } of marks) {
      const isStep = name === "step";
      let last = -Infinity;
      for (let i = Math.max(0, lastUpTo(times, this.time.from)); times[i] <= this.time.to; i++) {
        const x = Math.round(this.x(times[i]));
        if (x < 0 || x - last < (isStep ? 24 : 4)) continue;
        last = x;
        this.fill(name, x, 0, 1, this.height);
        if (!isStep) this.fill(name, x - 3, -7, 7, 7);
      }
    }
  }
}

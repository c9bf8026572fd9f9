// A canvas over a time axis, on which one thing at a time is pointed out and described.

const MARGIN = { left: 84, right: 12, top: 8, bottom: 24 };

/** @type {(name: string) => string} */
const color = (name) => getComputedStyle(main).getPropertyValue(`--${name}`);

/**
 * Lines across a chart at some times.
 * @typedef {{times: ArrayLike<number>, color: string, label: string}} Marks
 */
/**
 * A thing that a chart shows. `at` is a point of it, with a value for each axis, and a subclass adds what it needs.
 * @typedef {{at: number[]}} Item
 */
/**
 * In pixels from the top left of the plot: x, y, width and height.
 * @typedef {[number, number, number, number]} Box
 */

/**
 * A subclass supplies:
 * - `paint()`;
 * - `itemAt(x, y, reach)`, what is drawn at a pixel, or else within `reach` pixels of it;
 * - `itemNear(time)`, where the keyboard starts, and `neighbour(item, across, up)`, where an arrow key leads;
 * - `describe(item)`, its `Tip`, and `box(item)`;
 * - `hasRows`, if items lie above one another.
 */
class Chart {
  /** The one whose item the tooltip describes. */
  static active;

  /**
   * @param {string} description For those who cannot see it.
   * @param {Axis} time
   * @param {Axis} [vertical] A second axis that zooms.
   */
  constructor(description, time, vertical) {
    Object.assign(this, { time, vertical, axes: vertical ? [time, vertical] : [time] });
    // A screen reader passes the arrow keys on to an application.
    this.canvas = Object.assign(el("canvas"), { tabIndex: 0, role: "application", ariaLabel: description });
    this.canvas.setAttribute("aria-describedby", "help");
    this.cursor = Object.assign(el("div.cursor"), { hidden: true });
    this.element = el("div.chart", this.canvas, this.cursor);
    this.pen = this.canvas.getContext("2d");
    this.redraw = () => (this.frame ||= requestAnimationFrame(() => this.draw()));
    this.axes.forEach((axis) => axis.addEventListener("change", this.redraw));
    new ResizeObserver(() => this.draw()).observe(this.canvas);
    // The style sheet gives the canvas a transition of its colour, which ends when the theme changes.
    this.canvas.ontransitionend = this.redraw;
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
    return [range, el("div.buttons", zoom("Zoom in", 0.5), zoom("Zoom out", 2))];
  }

  /**
   * Holds still the selected item, or else the middle.
   * @param {number} factor
   */
  zoom(factor) {
    const at = this.selectedInView?.at;
    this.axes.forEach((axis, index) => axis.zoom(factor, at && axis.shareOf(at[index])));
  }

  /** @returns {Item | undefined} */
  get selectedInView() {
    const { selected } = this;
    return selected && this.axes.every((axis, index) => axis.shows(selected.at[index]))
      ? selected
      : undefined;
  }

  /**
   * Describes whatever is under the mouse, now and whenever the picture moves.
   * @param {{clientX: number, clientY: number}} pointer
   */
  hover({ clientX, clientY }) {
    this.activate({ pointer: { clientX, clientY } });
  }

  /**
   * Describes an item, and stays with it when the picture moves.
   * @param {Item | undefined} item
   */
  select(item) {
    item?.at.forEach((value, index) => this.axes[index].reveal(value));
    this.activate({ selected: item });
  }

  /**
   * Selects the next item in a direction, or a first one.
   * @param {number} across
   * @param {number} up
   */
  step(across, up) {
    const from = this.currentItem();
    this.select(from ? (this.neighbour(from, across, up) ?? from) : this.itemNear(this.time.middle));
  }

  /** @param {{pointer?: object, selected?: Item}} subject */
  activate({ pointer, selected }) {
    Chart.dismiss();
    Chart.active = Object.assign(this, { pointer, selected });
    this.showCurrent();
  }

  static dismiss() {
    if (Chart.active) Object.assign(Chart.active, { pointer: undefined, selected: undefined }).showCurrent();
    Chart.active = undefined;
  }

  /**
   * Where a point of the window is, in pixels from the top left of the plot.
   * @param {{clientX: number, clientY: number}} point
   */
  place({ clientX, clientY }) {
    const { left, top } = this.canvas.getBoundingClientRect();
    return [clientX - left - MARGIN.left, clientY - top - MARGIN.top];
  }

  /**
   * @param {{clientX: number, clientY: number}} point
   * @param {number} reach In pixels.
   * @returns {Item | undefined}
   */
  itemUnder(point, reach = 3) {
    const [x, y] = this.place(point);
    return x >= 0 && x < this.width && y >= 0 && y < this.height ? this.itemAt(x, y, reach) : undefined;
  }

  /** @returns {Item | undefined} */
  currentItem() {
    return this.pointer ? this.itemUnder(this.pointer) : this.selectedInView;
  }

  /** Puts the cursor around the current item, and the tooltip beside it. */
  showCurrent() {
    const item = this.currentItem();
    this.cursor.hidden = !item;
    if (!item) return showTip();
    const [x, y, width, height] = this.box(item);
    const [left, right] = [x, x + width].map((edge) => MARGIN.left + clamp(edge, 0, this.width));
    const [top, bottom] = [y, y + height].map((edge) => MARGIN.top + clamp(edge, 0, this.height));
    const sides = { left, top, width: right - left, height: bottom - top };
    for (const [side, pixels] of Object.entries(sides)) this.cursor.style[side] = `${pixels}px`;
    const corner = this.canvas.getBoundingClientRect();
    const beside = {
      clientX: corner.left + MARGIN.left + this.x(item.at[0]),
      clientY: corner.top + (top + bottom) / 2,
    };
    showTip(this.describe(item), this.pointer ?? beside);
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
    if (Chart.active === this) this.showCurrent();
  }

  /** @param {number} time */
  x(time) {
    return this.time.shareOf(time) * this.width;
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
        const x = Math.floor(this.x(times[i]));
        if (x < 0 || x - last < (isStep ? 24 : 4)) continue;
        last = x;
        this.fill(name, x, 0, 1, this.height);
        if (!isStep) this.fill(name, x - 3, -7, 7, 7);
      }
    }
  }
}

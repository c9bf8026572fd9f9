// Bytes over time, against a limit.

/**
 * A series that ends at `until`.
 * @typedef {Series & {label: string, color: string, filled?: boolean, until?: number}} Curve
 */

/** An arrow key moves by this share of the view. */
const KEY_STEP = 1 / 100;

/** An item is a column of pixels. Both its picture and its tooltip have the most that the column covers. */
class BytesChart extends Chart {
  /**
   * @param {Axis} time
   * @param {(from: number, to: number) => string} period Names the time that a column covers.
   * @param {Curve[]} curves The first is the one whose spikes the cursor seeks.
   * @param {{label: string, bytes: number | null}} limit
   * @param {Marks[]} marks
   */
  constructor(time, period, curves, limit, marks) {
    super(`Bytes over time: ${curves.map((curve) => curve.label).join(", ")}`, time);
    const peak = Math.max(...curves.map((curve) => largest(curve.y)));
    // A limit far above the curves would flatten them.
    const line = limit.bytes !== null && limit.bytes <= 3 * peak ? limit.bytes : null;
    Object.assign(this, {
      period,
      curves,
      marks,
      line,
      bytes: new Axis(1.06 * Math.max(peak, line), 1, roundSize),
    });
    const label = `${limit.label}, ${size(limit.bytes)}${line === null ? " (above the chart)" : ""}`;
    const limits = limit.bytes === null ? [] : [{ color: "bad", label, shape: "dashes" }];
    this.legend = legend([
      ...curves.map((curve) => ({ ...curve, shape: curve.filled ? "area" : "line" })),
      ...limits,
      ...marks.filter(({ times }) => times.length).map((each) => ({ ...each, shape: "upright" })),
    ]);
  }

  /** @param {number} bytes */
  y(bytes) {
    return this.height * (1 - bytes / this.bytes.len);
  }

  paint() {
    for (const tick of this.bytes.ticks(this.height / 32, true)) {
      this.fill("line", 0, Math.round(this.y(tick)), this.width, 1);
      this.write(this.bytes.label(tick), -8, this.y(tick), "right");
    }
    this.curves.forEach((curve) => this.trace(curve));
    this.mark(this.marks);
    for (let x = 0; this.line !== null && x < this.width; x += 10)
      this.fill("bad", x, this.y(this.line) - 1, 6, 1.5);
  }

  /** @param {number} column */
  timesOf(column) {
    return [column, column + 1].map((edge) => this.time.valueAt(edge / this.width));
  }

  /**
   * The most that a column of pixels covers, so that no spike is lost. Undefined after the curve's end.
   * @param {Curve} curve
   * @param {number} column
   */
  most(curve, column) {
    const [[from, to], { until = Infinity }] = [this.timesOf(column), curve];
    return from < until ? (curve.y[highestIn(curve, from, Math.min(to, until))] ?? 0) : undefined;
  }

  /** @param {Curve} curve */
  trace(curve) {
    const [{ pen }, { color: name, filled }] = [this, curve];
    const path = new Path2D();
    let columns = 0;
    for (; columns < this.width; columns++) {
      const most = this.most(curve, columns);
      if (most === undefined) break;
      path.lineTo(columns, this.y(most));
      path.lineTo(columns + 1, this.y(most));
    }
    Object.assign(pen, {
      strokeStyle: color(name),
      fillStyle: color(name),
      lineWidth: filled ? 1 : 1.75,
      lineJoin: "round",
    });
    pen.stroke(path);
    if (!filled || columns === 0) return;
    path.lineTo(columns, this.height);
    path.lineTo(0, this.height);
    pen.globalAlpha = 0.22;
    pen.fill(path);
    pen.globalAlpha = 1;
  }

  /**
   * A spike is too thin to hit, so one that is within reach wins over the column under the pointer.
   * @param {number} x
   * @param {number} _y
   * @param {number} reach
   */
  itemAt(x, _y, reach) {
    const own = Math.floor(x);
    const height = (column) => (column >= 0 && column < this.width ? this.most(this.curves[0], column) : 0);
    let highest = own;
    for (let away = 1; away <= reach + 1; away++) {
      for (const column of [own - away, own + away]) if (height(column) > height(highest)) highest = column;
    }
    // What goes on rising out of reach is a slope.
    const column = Math.abs(highest - own) > reach ? own : highest;
    return this.highestItem(...this.timesOf(column));
  }

  /**
   * @param {number} from
   * @param {number} to
   */
  highestItem(from, to) {
    const [{ x }, i] = [this.curves[0], highestIn(this.curves[0], from, to)];
    return { at: [(Math.max(from, x[i] ?? from) + Math.min(to, x[i + 1] ?? to)) / 2] };
  }

  /** @param {number} time */
  itemNear(time) {
    return { at: [time] };
  }

  /**
   * The view is cut into equal stretches, and the keys go to the highest point of each, so that they meet the spikes.
   * @param {Item} item
   * @param {number} across
   */
  neighbour({ at: [time] }, across) {
    const stride = Math.max(1, Math.round(this.time.span * KEY_STEP));
    const from = (Math.floor(time / stride) + across) * stride;
    if (from < 0 || from >= this.time.len) return undefined;
    return this.highestItem(from, Math.min(from + stride, this.time.len));
  }

  /** @param {Item} item */
  columnOf({ at: [time] }) {
    return Math.min(Math.floor(this.x(time)), this.width - 1);
  }

  /**
   * @param {Item} item
   * @returns {Box}
   */
  box(item) {
    return [this.columnOf(item), 0, 1, this.height];
  }

  /**
   * @param {Item} item
   * @returns {Tip}
   */
  describe(item) {
    const column = this.columnOf(item);
    const values = this.curves.map((curve) => [curve.label, this.most(curve, column)]);
    const known = values.filter(([, bytes]) => bytes !== undefined);
    return [this.period(...this.timesOf(column)), ...known.map(([label, bytes]) => [label, size(bytes)])];
  }
}

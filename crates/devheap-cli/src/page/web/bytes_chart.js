// Bytes over time, against a limit.

/**
 * A series that ends at `until`.
 * @typedef {Series & {label: string, color: string, filled?: boolean, until?: number}} Curve
 */

class BytesChart extends Chart {
  /**
   * @param {Axis} time
   * @param {(time: number) => string} moment
   * @param {Curve[]} curves
   * @param {{label: string, bytes: number | null}} limit
   * @param {Marks[]} marks
   */
  constructor(time, moment, curves, limit, marks) {
    super(`Bytes over time: ${curves.map((curve) => curve.label).join(", ")}`, time);
    const peak = Math.max(...curves.map((curve) => largest(curve.y)));
    // A limit far above the curves would flatten them.
    const line = limit.bytes !== null && limit.bytes <= 3 * peak ? limit.bytes : null;
    Object.assign(this, {
      moment,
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

  /**
   * Draws the most that each column of pixels holds, so that no spike is lost.
   * @param {Curve} curve
   */
  trace({ x, y, color: name, filled, until = Infinity }) {
    const { pen, time } = this;
    const columns = Math.min(this.width, this.x(until));
    const path = new Path2D();
    let next = lastUpTo(x, time.from) + 1;
    for (let column = 0; column < columns; column++) {
      const end = time.from + ((column + 1) / this.width) * time.span;
      let most = y[next - 1] ?? 0;
      for (; x[next] < end; next++) most = Math.max(most, y[next]);
      path.lineTo(column, this.y(most));
      path.lineTo(column + 1, this.y(most));
    }
    Object.assign(pen, {
      strokeStyle: color(name),
      fillStyle: color(name),
      lineWidth: filled ? 1 : 1.75,
      lineJoin: "round",
    });
    pen.stroke(path);
    if (!filled || columns <= 0) return;
    path.lineTo(Math.ceil(columns), this.height);
    path.lineTo(0, this.height);
    pen.globalAlpha = 0.22;
    pen.fill(path);
    pen.globalAlpha = 1;
  }

  /**
   * @param {number} time
   * @returns {Tip}
   */
  tipAt(time) {
    const known = this.curves.filter(({ until = Infinity }) => time < until);
    return [this.moment(time), ...known.map((curve) => [curve.label, size(valueAt(curve, time))])];
  }
}

// What each stream of the device did, and when.

/**
 * Spans in order, which do not overlap. A `caption` is written on a span in place of a `name` that is long.
 * @typedef {{start: Float64Array, end: Float64Array, label: string, color: string,
 *   name: (index: number) => string, caption?: (index: number) => string,
 *   facts: (index: number) => string[][]}} Lane
 */

const NARROWEST_NAMED = 40;

/** An item is a span, with its `row` and its `index` there. */
class Lanes extends Chart {
  hasRows = true;

  /**
   * @param {Axis} time
   * @param {Lane[]} lanes
   * @param {Marks[]} marks
   */
  constructor(time, lanes, marks) {
    super(`Work over time: ${lanes.map((lane) => lane.label).join(", ")}`, time);
    Object.assign(this, { lanes, marks });
    this.canvas.classList.add("short");
  }

  paint() {
    this.lanes.forEach((lane, row) => {
      const [top, height] = this.band(row);
      this.write(lane.label, -8, top + height / 2, "right", "text");
      this.paintLane(lane, top, height);
    });
    this.mark(this.marks);
  }

  /**
   * A lane's top and height.
   * @param {number} row
   */
  band(row) {
    const pitch = this.height / this.lanes.length;
    return [row * pitch + 4, pitch - 8];
  }

  /**
   * Each column of pixels is as strong as it is busy, and never too faint to see.
   * @param {Lane} lane
   * @param {number} top
   * @param {number} height
   */
  paintLane({ start, end, color: name, name: nameOf, caption = nameOf }, top, height) {
    const { pen, time, width } = this;
    const busy = new Float64Array(width);
    const wide = [];
    for (let i = Math.max(0, lastUpTo(start, time.from)); start[i] < time.to; i++) {
      const [left, right] = [Math.max(0, this.x(start[i])), Math.min(width, this.x(end[i]))];
      for (let x = Math.floor(left); x < right; x++) busy[x] += Math.min(right, x + 1) - Math.max(left, x);
      if (right - left >= 6) wide.push([i, left, right]);
    }
    this.fill("panel", 0, top, width, height);
    pen.fillStyle = color(name);
    busy.forEach((share, x) => {
      pen.globalAlpha = share > 0 ? Math.min(1, 0.2 + 0.8 * share) : 0;
      pen.fillRect(x, top, 1, height);
    });
    pen.globalAlpha = 1;
    for (const [i, left, right] of wide) {
      this.fill("seam", Math.round(right) - 1, top, 1, height);
      if (right - left < NARROWEST_NAMED) continue;
      pen.save();
      pen.beginPath();
      pen.rect(left, top, right - left - 4, height);
      pen.clip();
      this.write(caption(i), left + 4, top + height / 2, "left", "page");
      pen.restore();
    }
  }

  /**
   * @param {number} x
   * @param {number} y
   * @param {number} reach
   */
  itemAt(x, y, reach) {
    const row = Math.floor((y / this.height) * this.lanes.length);
    const item = this.nearestIn(row, this.time.valueAt(x / this.width));
    return item && Math.abs(this.x(item.at[0]) - x) <= reach ? item : undefined;
  }

  /**
   * The span of a lane that is nearest to a time, with its point that is. Undefined if the lane is empty.
   * @param {number} row
   * @param {number} time
   */
  nearestIn(row, time) {
    const { start, end } = this.lanes[row];
    if (start.length === 0) return undefined;
    const before = lastUpTo(start, time);
    const index = before < 0 || start[before + 1] - time < time - end[before] ? before + 1 : before;
    return { row, index, at: [clamp(time, start[index], end[index])] };
  }

  /** @param {number} time */
  itemNear(time) {
    return this.nearestIn(0, time);
  }

  /**
   * @param {Item & {row: number, index: number}} item
   * @param {number} across
   * @param {number} up
   */
  neighbour({ row, index, at: [time] }, across, up) {
    if (across) {
      const [{ start, end }, next] = [this.lanes[row], index + across];
      return next in start ? { row, index: next, at: [(start[next] + end[next]) / 2] } : undefined;
    }
    let next = row - up;
    while (this.lanes[next]?.start.length === 0) next -= up;
    return next in this.lanes ? this.nearestIn(next, time) : undefined;
  }

  /**
   * @param {{row: number, index: number}} item
   * @returns {Box}
   */
  box({ row, index }) {
    const [{ start, end }, [top, height]] = [this.lanes[row], this.band(row)];
    return [this.x(start[index]), top, this.x(end[index]) - this.x(start[index]), height];
  }

  /**
   * @param {{row: number, index: number}} item
   * @returns {Tip}
   */
  describe({ row, index }) {
    const { start, end, name, facts } = this.lanes[row];
    return [
      name(index),
      ["Starts at", this.time.label(start[index])],
      ["Takes", duration(end[index] - start[index])],
      ...facts(index),
    ];
  }
}

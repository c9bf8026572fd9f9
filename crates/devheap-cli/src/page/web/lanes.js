// What each stream of the device did, and when.

/**
 * Spans in order, which do not overlap.
 * @typedef {{start: Float64Array, end: Float64Array, label: string, color: string,
 *   name: (index: number) => string, facts: (index: number) => string[][]}} Lane
 */

const NARROWEST_NAMED = 40;

class Lanes extends Chart {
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
    const pitch = this.height / this.lanes.length;
    this.lanes.forEach((lane, index) => {
      this.write(lane.label, -8, (index + 0.5) * pitch, "right", "text");
      this.paintLane(lane, index * pitch + 4, pitch - 8);
    });
    this.mark(this.marks);
  }

  /**
   * Each column of pixels is as strong as it is busy, and never too faint to see.
   * @param {Lane} lane
   * @param {number} top
   * @param {number} height
   */
  paintLane({ start, end, color: name, name: nameOf }, top, height) {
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
      this.write(nameOf(i), left + 4, top + height / 2, "left", "page");
      pen.restore();
    }
  }

  /**
   * Finds a span within two pixels.
   * @param {number} time
   * @param {number} _across
   * @param {number} down
   * @returns {Tip | undefined}
   */
  tipAt(time, _across, down) {
    const lane = this.lanes[Math.floor(down * this.lanes.length)];
    if (!lane) return undefined;
    const { start, end } = lane;
    const [reach, before] = [(2 * this.time.span) / this.width, lastUpTo(start, time)];
    const i = [before, before + 1].find(
      (index) => start[index] - reach <= time && time <= end[index] + reach,
    );
    if (i === undefined) return undefined;
    return [
      lane.name(i),
      ["Starts at", duration(start[i])],
      ["Takes", duration(end[i] - start[i])],
      ...lane.facts(i),
    ];
  }
}

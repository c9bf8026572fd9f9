// The part of a range that is in view. Charts that share an axis move together.

/** @type {(value: number, least: number, most: number) => number} */
const clamp = (value, least, most) => Math.max(least, Math.min(value, most));

class Axis extends EventTarget {
  /**
   * @param {number} len
   * @param {number} closest The least that a view may span.
   * @param {(value: number) => string} label
   */
  constructor(len, closest, label) {
    super();
    this.len = Math.max(len, 1);
    this.closest = Math.min(closest, this.len);
    this.label = label;
    this.from = 0;
    this.span = this.len;
  }

  get to() {
    return this.from + this.span;
  }

  get middle() {
    return this.valueAt(0.5);
  }

  /** @param {number} share Of the view. */
  valueAt(share) {
    return this.from + this.span * share;
  }

  /** @param {number} value */
  shareOf(value) {
    return (value - this.from) / this.span;
  }

  /** @param {number} value */
  shows(value) {
    return value >= this.from && value <= this.to;
  }

  /**
   * @param {number} from
   * @param {number} span
   */
  view(from, span) {
    this.span = span;
    this.from = clamp(from, 0, this.len - span);
    this.dispatchEvent(new Event("change"));
  }

  /**
   * Scales the span, and holds still the point at a share of the view.
   * @param {number} factor
   * @param {number} share
   */
  zoom(factor, share = 0.5) {
    const span = clamp(this.span * factor, this.closest, this.len);
    this.view(this.from + (this.span - span) * share, span);
  }

  /** @param {number} share */
  pan(share) {
    if (share !== 0) this.view(this.valueAt(share), this.span);
  }

  /**
   * @param {number} value
   * @param {number} span
   */
  centre(value, span) {
    span = Math.max(span, this.closest);
    this.view(value - span / 2, span);
  }

  /** @param {number} value */
  reveal(value) {
    if (!this.shows(value)) this.centre(value, this.span);
  }

  reset() {
    this.view(0, this.len);
  }

  /**
   * Round values in view, at most about `most` of them.
   * @param {number} most
   * @param {boolean} binary
   */
  ticks(most, binary = false) {
    const least = Math.max(1, this.span / Math.max(most, 1));
    const decade = 10 ** Math.floor(Math.log10(least));
    const step = binary
      ? 2 ** Math.ceil(Math.log2(least))
      : decade * [1, 2, 5, 10].find((n) => n * decade >= least);
    const first = Math.ceil(this.from / step);
    return Array.from(
      { length: Math.floor(this.to / step) - first + 1 },
      (_, index) => (first + index) * step,
    );
  }
}

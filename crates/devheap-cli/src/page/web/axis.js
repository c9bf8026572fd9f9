// The part of a range that is in view. Charts that share an axis move together.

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

  get isWhole() {
    return this.span === this.len;
  }

  /**
   * @param {number} from
   * @param {number} span
   */
  view(from, span) {
    this.span = span;
    this.from = Math.max(0, Math.min(from, this.len - span));
    this.dispatchEvent(new Event("change"));
  }

  /**
   * Scales the span, and holds still the point at a share of the view.
   * @param {number} factor
   * @param {number} share
   */
  zoom(factor, share = 0.5) {
    const span = Math.max(this.closest, Math.min(this.span * factor, this.len));
    this.view(this.from + (this.span - span) * share, span);
  }

  /** @param {number} share */
  pan(share) {
    this.view(this.from + this.span * share, this.span);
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

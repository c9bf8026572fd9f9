// Numbers and foreign text, as people read them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/** @type {(value: number, digits?: number) => string} */
const count = (value, digits = 0) => value.toLocaleString("en-US", { maximumFractionDigits: digits });

/** @type {(bytes: number) => number} */
const unitOf = (bytes) => Math.floor(Math.log2(Math.max(bytes, 1)) / 10);

/** @type {(bytes: number) => string} */
function size(bytes) {
  const unit = unitOf(bytes);
  return `${(bytes / 1024 ** unit).toFixed(unit ? 2 : 0)} ${UNITS[unit]}`;
}

/**
 * Without the digits that a round figure does not need.
 * @type {(bytes: number) => string}
 */
const roundSize = (bytes) => `${count(bytes / 1024 ** unitOf(bytes), 3)} ${UNITS[unitOf(bytes)]}`;

/** @type {(nanos: number, digits?: number) => string} */
function duration(nanos, digits = 3) {
  const unit = Math.min(3, Math.floor(Math.log10(Math.max(nanos, 1)) / 3));
  return `${count(nanos / 1000 ** unit, digits)} ${["ns", "µs", "ms", "s"][unit]}`;
}

/** @type {(part: number, whole: number) => string} */
const percent = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;

/**
 * Spells out the characters that would hide or reorder their neighbours.
 * @type {(text: string) => string}
 */
const visible = (text) =>
  text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (char) => `\\u{${char.codePointAt(0).toString(16)}}`);

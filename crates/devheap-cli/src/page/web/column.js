// Long lists of numbers, which column.rs packs.

/**
 * `y` bytes from time `x` on.
 * @typedef {{x: Float64Array, y: Float64Array}} Series
 */

/** @type {(packed: string) => Promise<Float64Array>} */
async function unpackColumn(packed) {
  const text = atob(packed);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const inflated = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  const values = new Float64Array(await new Response(inflated).arrayBuffer());
  for (let i = 1; i < values.length; i++) values[i] += values[i - 1];
  return values;
}

/**
 * A copy of an object with its columns unpacked. Arrays hold none.
 * @type {(value: any) => Promise<any>}
 */
async function unpack(value) {
  if (value?.constructor !== Object) return value;
  if ("packed" in value) return unpackColumn(value.packed);
  const entries = Object.entries(value).map(async ([key, inner]) => [key, await unpack(inner)]);
  return Object.fromEntries(await Promise.all(entries));
}

/**
 * The index of the last value that is at most `limit`, or -1.
 * @type {(sorted: ArrayLike<number>, limit: number) => number}
 */
function lastUpTo(sorted, limit) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (sorted[middle] <= limit) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/** @type {(values: Float64Array) => number} */
const largest = (values) => values.reduce((most, value) => Math.max(most, value), 0);

/** @type {(values: Float64Array) => number} */
const total = (values) => values.reduce((sum, value) => sum + value, 0);

/**
 * The index of the highest value from one time until just before another, or -1 before the first.
 * @type {(series: Series, from: number, to: number) => number}
 */
function highestIn({ x, y }, from, to) {
  let highest = lastUpTo(x, from);
  for (let i = highest + 1; x[i] < to; i++) if (y[i] > (y[highest] ?? 0)) highest = i;
  return highest;
}

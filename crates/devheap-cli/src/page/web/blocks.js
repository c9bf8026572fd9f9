// What a replay's blocks add up to. A block is live from its start row until just before its end row.

/**
 * The `Rank` of replay/page.rs, unpacked.
 * @typedef {Record<string, any>} Rank
 */
/** @typedef {{title: string, keys: Float64Array, label: (key: number) => string}} Grouping */
/** @typedef {{key: number, bytes: number, blocks: number, color: string, stacks: Map<number, number>}} Group */

/** How many of the largest groups have a colour of their own. */
const GROUP_COLORS = 8;

/** @type {(row: number) => string} */
const eventName = (row) => `Event ${count(Math.floor(row) + 1)}`;

/** @type {(from: number, to: number) => string} */
function eventsName(from, to) {
  const [first, last] = [Math.floor(from) + 1, Math.ceil(to)];
  return first < last ? `The most in events ${count(first)} – ${count(last)}` : eventName(from);
}

/** @type {(rank: Rank) => Series} */
function liveBytes({ rows, blocks }) {
  const [x, y] = [new Float64Array(rows), new Float64Array(rows + 1)];
  for (let i = 0; i < blocks.size.length; i++) {
    y[blocks.start[i]] += blocks.size[i];
    y[blocks.end[i]] -= blocks.size[i];
  }
  for (let row = 1; row < rows; row++) {
    x[row] = row;
    y[row] += y[row - 1];
  }
  return { x, y: y.subarray(0, rows) };
}

/**
 * The most telling first.
 * @type {(rank: Rank) => Grouping[]}
 */
function groupings({ blocks, stacks, streams }) {
  const label = (key) => stacks.labels[key];
  return [
    stacks?.frames.length && {
      title: "Source line",
      keys: blocks.stack.map((stack) => stacks.label[stack]),
      label,
    },
    {
      title: "Size",
      keys: blocks.size,
      label: (bytes) => (bytes < 1024 ? size(bytes) : `${size(bytes)} (${count(bytes)} B)`),
    },
    { title: "Stream", keys: blocks.stream, label: (stream) => `Stream ${streams[stream]}` },
  ].filter(Boolean);
}

/**
 * The blocks that are live after a row, largest group first.
 * @type {(rank: Rank, grouping: Grouping, row: number) => Group[]}
 */
function groupsAt({ blocks }, { keys }, row) {
  const groups = new Map();
  for (let i = 0; blocks.start[i] <= row; i++) {
    if (blocks.end[i] <= row) continue;
    const [key, stack] = [keys[i], blocks.stack[i]];
    if (!groups.has(key)) groups.set(key, { key, bytes: 0, blocks: 0, color: "other", stacks: new Map() });
    const group = groups.get(key);
    group.bytes += blocks.size[i];
    group.blocks += 1;
    if (stack !== undefined) group.stacks.set(stack, (group.stacks.get(stack) ?? 0) + blocks.size[i]);
  }
  const sorted = [...groups.values()].sort((one, other) => other.bytes - one.bytes);
  sorted.slice(0, GROUP_COLORS).forEach((group, index) => (group.color = `group-${index}`));
  return sorted;
}

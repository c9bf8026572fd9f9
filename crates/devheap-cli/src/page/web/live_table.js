// What is live at one moment, in groups, with their stacks.

const STACKS_SHOWN = 10;

/**
 * Innermost frame first. Native frames are folded away where there are others.
 * @type {(rank: Rank, stack: number) => HTMLElement}
 */
function stackList({ stacks }, stack) {
  const frames = Array.from(
    stacks.calls.subarray(stacks.end[stack - 1] ?? 0, stacks.end[stack]),
    (id) => stacks.frames[id],
  );
  const list = (shown) =>
    el(
      "ol.stack",
      shown.map(([file, line, name]) => el("li", el("b", name), " ", line ? `${file}:${line}` : file)),
    );
  const python = frames.filter(([file]) => /\.py$|^</.test(file));
  if (python.length === 0 || python.length === frames.length)
    return frames.length ? list(frames) : el("p.note", "No frames.");
  const unfold = button(
    `Show all ${count(frames.length)} frames`,
    () => both.replaceChildren(list(frames)),
    "button.more",
  );
  const both = el("div", list(python), unfold);
  return both;
}

/**
 * Makes its contents when it is first opened.
 * @type {(title: Child[], contents: () => Child[]) => HTMLElement}
 */
function folded(title, contents) {
  const details = el("details", el("summary", title));
  details.firstChild.addEventListener("click", () => details.append(el("div.inside", contents())), {
    once: true,
  });
  return details;
}

/** @type {(rank: Rank, group: Group) => Child[]} */
function stacksOf(rank, group) {
  const stacks = [...group.stacks].sort((one, other) => other[1] - one[1]);
  const entry = ([stack, bytes]) => [el("p.note", `${size(bytes)} from this stack`), stackList(rank, stack)];
  const rest =
    stacks.length > STACKS_SHOWN &&
    el("p.note", `And ${count(stacks.length - STACKS_SHOWN)} smaller stacks.`);
  return [...stacks.slice(0, STACKS_SHOWN).flatMap(entry), rest];
}

/** @type {(rank: Rank, grouping: Grouping, groups: Group[]) => HTMLElement} */
function groupTable(rank, { title, label }, groups) {
  if (groups.length === 0) return el("p.note", "Nothing is live then.");
  const live = groups.reduce((sum, group) => sum + group.bytes, 0);
  const name = (group) => {
    const text = [swatch(group.color), label(group.key)];
    return rank.stacks?.frames.length ? folded(text, () => stacksOf(rank, group)) : text;
  };
  const share = ({ bytes }) => {
    const bar = el("span");
    bar.style.width = percent(bytes, live);
    return [el("span.bar", bar), el("span.share", percent(bytes, live))];
  };
  const columns = [
    { title, key: (group) => (title === "Size" ? group.key : label(group.key)), cell: name, isText: true },
    { title: "Bytes", key: (group) => group.bytes, cell: (group) => size(group.bytes) },
    { title: "Share", key: (group) => group.bytes, cell: share },
    { title: "Blocks", key: (group) => group.blocks, cell: (group) => count(group.blocks) },
  ];
  return sortableTable(columns, groups, 1);
}

/**
 * The map takes its colours from the table.
 * @type {(rank: Rank, peak: number, map: AddressMap) => HTMLElement}
 */
function liveSection(rank, peak, map) {
  const ways = groupings(rank);
  const moments = [
    ["Peak", "the peak", peak],
    ["Failure", "the last failed request", rank.failures.at(-1)?.row],
    ["Out of memory", "devheap's failure", rank.refusal ? rank.refusal.row - 1 : undefined],
    ["End", "the end", rank.rows - 1],
  ].filter(([, , row]) => row !== undefined);
  const body = el("div");
  let [way, moment] = [ways[0], moments[0]];
  const tools = [
    choice(
      moments.map(([label]) => label),
      (index) => ((moment = moments[index]), update()),
    ),
    choice(
      ways.map(({ title }) => title),
      (index) => ((way = ways[index]), update()),
    ),
  ];
  const whole = section("live", "", tools, body);
  function update() {
    const groups = groupsAt(rank, way, moment[2]);
    whole.querySelector("h2").textContent = `Live at ${moment[1]}, by ${way.title.toLowerCase()}`;
    body.replaceChildren(groupTable(rank, way, groups));
    map.colorBy(way, groups);
  }
  update();
  return whole;
}

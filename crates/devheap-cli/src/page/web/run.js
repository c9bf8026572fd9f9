// The page of `devheap run`. Time is counted in nanoseconds.

/**
 * The `Data` of run/page.rs, unpacked.
 * @typedef {Record<string, any>} Run
 */

/** Of an op's name, which may be of any length. */
const MAX_NAME = 200;

/** @type {(run: Run, index: number) => string} */
const opName = ({ op_names, compute }, index) => op_names[compute.id[index]].slice(0, MAX_NAME);

/**
 * The times when no op runs, each with the op that follows.
 * @type {(run: Run) => Lane}
 */
function stalls(run) {
  const { start, end } = run.compute;
  const next = Float64Array.from(start.keys()).filter((i) => start[i] > (end[i - 1] ?? 0));
  return {
    label: "Stalls",
    color: "bad",
    start: next.map((i) => end[i - 1] ?? 0),
    end: next.map((i) => start[i]),
    name: () => "Stall",
    facts: (i) => [["Holds up", opName(run, next[i])]],
  };
}

/** @type {(run: Run) => Child[]} */
function timelineSections(run) {
  const { compute, upload, download, resident } = run;
  if (compute.start.length === 0) {
    const why = run.ran
      ? "This device cannot time its work."
      : "No step ran, because the graph does not fit its budget.";
    return [section("empty", "Nothing to draw", [], el("p", why))];
  }
  const copies = (lane, label, color) => ({
    ...lane,
    label,
    color,
    name: (i) => `Tensor ${lane.id[i]}`,
    facts: (i) => [["Size", size(lane.bytes[i])]],
  });
  const opFacts = (i) => [
    ["Op", count(compute.id[i])],
    ["Its tensors", size(compute.bytes[i])],
  ];
  const lanes = [
    { ...compute, label: "Compute", color: "live", name: (i) => opName(run, i), facts: opFacts },
    stalls(run),
    copies(upload, "Upload", "ours"),
    copies(download, "Download", "recorded"),
  ];
  const end = Math.max(...lanes.map((lane) => largest(lane.end)));
  // Enough to tell neighbouring ticks apart, however close the view.
  const digits = (nanos) => Math.ceil(Math.log10(Math.max(nanos / time.span, 1))) + 2;
  const time = new Axis(end, 1000, (nanos) => duration(nanos, digits(nanos)));
  const marks = [
    {
      label: "End of a step",
      color: "step",
      times: compute.end.filter((_, i) => compute.id[i] === run.op_names.length - 1),
    },
  ];
  const work = new Lanes(time, lanes, marks);
  const share = ({ label, color, start, end: ends }) => ({
    color,
    label: `${label}: ${percent(total(ends.map((at, i) => at - start[i])), end)}`,
  });
  const curve = { ...resident, label: "Resident", color: "live", filled: true };
  const chart = new BytesChart(time, duration, [curve], { label: "Budget", bytes: run.budget }, marks);
  const note =
    "Shares are of the whole run. A stall is time in which no op runs. " +
    "Scroll to zoom, drag to pan, double-click to reset.";
  return [
    section(
      "lanes",
      "Work over time",
      work.controls(),
      legend(lanes.map(share)),
      work.canvas,
      el("p.note", note),
    ),
    section("bytes", "Resident bytes", chart.controls(), chart.legend, chart.canvas),
  ];
}

unpack(data).then((run) => show([verdict(run.summary), ...timelineSections(run), allFigures(run.summary)]));

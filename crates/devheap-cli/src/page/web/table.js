// A table that sorts by any column, and shows its rows a page at a time.

const ROWS_AT_ONCE = 15;

/**
 * @template Row
 * @param {{title: string, key: (row: Row) => number | string, cell: (row: Row) => Child | Child[],
 *   isText?: boolean}[]} columns
 * @param {Row[]} rows In the order in which they first show.
 * @param {number} [sortedBy] The column that falls in that order.
 */
function sortableTable(columns, rows, sortedBy) {
  const body = el("tbody");
  const more = button("", () => fill(shown * 4), "button.more");
  const cell = (tag, { isText }, content) => el(isText ? tag : `${tag}.number`, content);
  const heads = columns.map((column, index) =>
    cell(
      "th",
      column,
      button(column.title, () => sort(index)),
    ),
  );
  const collator = new Intl.Collator("en", { numeric: true });
  let shown;

  function fill(most) {
    shown = most;
    const row = (each) =>
      el(
        "tr",
        columns.map((column) => cell("td", column, column.cell(each))),
      );
    body.replaceChildren();
    rows.slice(0, shown).forEach((each) => body.append(row(each)));
    more.hidden = shown >= rows.length;
    more.textContent = `Show more (${count(rows.length - shown)} left)`;
  }

  function sort(index) {
    const { key, isText } = columns[index];
    const rises = heads[index].ariaSort ? heads[index].ariaSort === "descending" : isText;
    const compare = (one, other) => (typeof one === "string" ? collator.compare(one, other) : one - other);
    rows = rows.toSorted((one, other) => compare(key(one), key(other)) * (rises ? 1 : -1));
    heads.forEach((head) => (head.ariaSort = null));
    heads[index].ariaSort = rises ? "ascending" : "descending";
    fill(shown);
  }

  if (sortedBy !== undefined) heads[sortedBy].ariaSort = "descending";
  fill(ROWS_AT_ONCE);
  return el("div.table", el("table", el("thead", el("tr", heads)), body), more);
}

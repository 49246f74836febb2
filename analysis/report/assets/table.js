// A table that sorts, filters, and draws only the rows that are asked for.
//
// A column has a `title`, a `kind` (key, number, text, prose or note) and `cell(row)`, which gives
// at least a `text`. With `options` it has a filter, and with `measure` its heading explains that.

const PAGE_ROWS = 15;
const MORE_ROWS = 100;
const PRINTED_CHARACTERS = 124; // what fits across a page in the print style's font
const LONGEST = 40; // characters that a printed cell has on one line
const LEAST_ROOM = 450; // pixels beside the key columns, on a wide screen
const collator = new Intl.Collator("en", { numeric: true });

class Table {
  #order = null;
  #choices = new Map();
  #limit = PAGE_ROWS;
  #width = 0;

  // `onChange` is called with the table after each change. `plain` leaves out filters.
  // Paper gets the rows that are drawn, or `printedRows` if that is more.
  constructor(root, { name, rows, columns, ...options }) {
    const defaults = { caption: "", plain: false, printedRows: 0, onChange: () => {} };
    Object.assign(this, defaults, options, { root, name, rows, columns });
    this.scroller = element("div", {
      className: "scroll",
      tabIndex: 0,
      role: "region",
      ariaLabel: name,
    });
    this.status = element("span", { className: "hint", role: "status" });
    this.more = button("action more", () => this.#showMore(), "Show more");
    this.printed = element("div", { className: "printed" });
    const actions = [
      this.more,
      copyButton(() => sheet(this.#lines(false), "\t")),
      button("action save", () => saveSheet(name, this.#lines(true)), "Save CSV"),
    ];
    const footer = element("div", { className: "actions" }, this.status, ...actions);
    root.classList.add("table");
    root.replaceChildren(this.#filters(), this.scroller, footer, this.printed);
    this.#update();
    new ResizeObserver(() => root.clientWidth !== this.#width && this.#draw()).observe(root);
    addEventListener("beforeprint", () => this.#print());
  }

  // The chosen filters, as [title, value].
  get choices() {
    return [...this.#choices].map(([column, value]) => [column.title, value]);
  }

  // Filters stay, so the new columns must include those that have one.
  setColumns(columns) {
    this.columns = columns;
    if (!columns.includes(this.#order?.column)) this.#order = null;
    this.#update();
  }

  #filters() {
    const filters = this.columns
      .filter((column) => !this.plain && column.options?.length > 1)
      .map((column) => {
        const options = column.options.map((text, place) => new Option(text, place));
        const select = element("select", { name: column.title }, new Option("all", ""), ...options);
        select.onchange = () => {
          if (select.value === "") this.#choices.delete(column);
          else this.#choices.set(column, column.options[select.value]);
          this.#limit = PAGE_ROWS;
          this.#update();
        };
        return labelled(column.title, select);
      });
    return element("div", { className: "controls" }, ...filters);
  }

  #update() {
    const choices = [...this.#choices];
    this.shown = this.rows.filter((row) => choices.every(([c, text]) => c.cell(row).text === text));
    if (this.#order) this.#sort(this.#order);
    this.#draw();
    this.onChange(this);
  }

  // Cells without a number stay below the numbers in both directions.
  #sort({ column, sign }) {
    const entries = this.shown.map((row) => {
      const { text, value = NaN } = column.cell(row);
      return { row, text, value, blank: Number.isNaN(value) };
    });
    entries.sort(
      (a, b) =>
        a.blank - b.blank ||
        sign * (a.blank ? collator.compare(a.text, b.text) : a.value - b.value),
    );
    this.shown = entries.map((entry) => entry.row);
  }

  #showMore() {
    this.#limit += MORE_ROWS;
    this.#draw();
  }

  #draw() {
    const rows = this.shown.slice(0, this.#limit);
    this.#width = this.root.clientWidth;
    this.scroller.replaceChildren(this.#table(this.columns, rows, false));
    // Key columns stay in view, so they are stacked in one if they would leave the rest no room.
    const overflows = this.scroller.scrollWidth > this.scroller.clientWidth;
    if (this.#width - this.#pinKeys() < Math.min(0.55 * this.#width, LEAST_ROOM) && overflows) {
      this.scroller.replaceChildren(this.#table(this.columns, rows, true));
    }
    this.more.hidden = rows.length === this.shown.length;
    this.status.textContent = this.#count(rows);
  }

  // Returns the width of the key columns.
  #pinKeys() {
    const widths = findAll("thead .key", this.scroller).map(
      (cell) => cell.getBoundingClientRect().width,
    );
    const sum = (count) => widths.slice(0, count).reduce((a, b) => a + b, 0);
    for (const cell of findAll(".key", this.scroller)) cell.style.left = `${sum(cell.cellIndex)}px`;
    return sum(widths.length);
  }

  #count(rows) {
    const part = rows.length < this.shown.length ? `The first ${rows.length} of ` : "";
    const count = this.plain ? "" : `${part}${counted(this.shown.length, "row")}.`;
    return `${count} ${this.caption}`.trim();
  }

  #table(columns, rows, stacked) {
    const keys = columns.filter((column) => column.kind === "key");
    const rest = columns.filter((column) => column.kind !== "key").map((column) => [column]);
    const groups = [...(stacked ? [keys] : keys.map((column) => [column])), ...rest];
    const line = (tagOf, contentOf) =>
      groups.map((group) => {
        const className = stacked && group === keys ? "key stacked" : group[0].kind;
        const parts = group.map((column) => element("div", {}, ...contentOf(column)));
        return element(tagOf(group[0]), { className }, ...parts);
      });
    const headings = line(
      () => "th",
      (column) => this.#heading(column),
    );
    groups.forEach((group, place) => {
      headings[place].scope = "col";
      if (!group.includes(this.#order?.column)) return;
      headings[place].ariaSort = this.#order.sign > 0 ? "ascending" : "descending";
    });
    const tagOf = (column) => (column.kind === "key" ? "th" : "td");
    const body = rows.map((row) =>
      element("tr", {}, ...line(tagOf, (column) => contentOf(column, row))),
    );
    const head = element("thead", {}, element("tr", {}, ...headings));
    return element("table", {}, head, element("tbody", {}, ...body));
  }

  #heading(column) {
    const sign = this.#order?.column === column ? this.#order.sign : 0;
    const sortBy = () => {
      const place = findAll(".sort", this.scroller).indexOf(sorter);
      this.#order = { column, sign: sign > 0 ? -1 : 1 };
      this.#update();
      findAll(".sort", this.scroller)[place].focus({ preventScroll: true });
    };
    // A dotted key may break after its dots.
    const title = column.title.split(/(?<=\.)/).flatMap((part, i) => [i && element("wbr"), part]);
    const sorter = button("sort", sortBy, ...(column.measure ? [] : title));
    sorter.ariaLabel = `Sort by ${column.title}`;
    sorter.dataset.arrow = ["▼", "↕", "▲"][sign + 1];
    return [column.measure && measureButton(column.measure, column.title), sorter];
  }

  // All rows that pass the filters. `exact` gives a measure's unrounded mean, its error and marks.
  #lines(exact) {
    const headings = this.columns.flatMap(({ title, means }) =>
      exact && means ? [title, `${title} stderr`, `${title} marks`] : [title],
    );
    const fields = (column, row) => {
      const cell = column.cell(row);
      if (!(exact && column.means)) return [cellText(cell)];
      return [
        cell.value,
        Number(cell.stderr.toPrecision(6)),
        Number.isNaN(cell.value) ? cell.text : cell.marks,
      ];
    };
    return [
      headings,
      ...this.shown.map((row) => this.columns.flatMap((column) => fields(column, row))),
    ];
  }

  // Paper does not scroll, so the columns go into as many tables as they need, each with the keys.
  #print() {
    const rows = this.shown.slice(0, Math.max(this.#limit, this.printedRows));
    const size = (column) => {
      const words = column.title.split(" ").map((word) => word.length);
      return (
        3 +
        Math.min(
          LONGEST,
          Math.max(...words, ...rows.map((row) => cellText(column.cell(row)).length)),
        )
      );
    };
    const keys = this.columns.filter((column) => column.kind === "key");
    const room = PRINTED_CHARACTERS - keys.reduce((sum, column) => sum + size(column), 0);
    const parts = [];
    let used = Infinity;
    for (const column of this.columns.filter((each) => each.kind !== "key")) {
      if (used + size(column) > room) [used, parts[parts.length]] = [0, []];
      const wraps = column.kind === "note" || size(column) > LONGEST;
      parts.at(-1).push(wraps ? { ...column, kind: "prose" } : column);
      used += size(column);
    }
    const filters = this.choices.map((choice) => `Only ${choice.join("=")}. `).join("");
    const filled = (part) => rows.filter((row) => part.some((column) => column.cell(row).text));
    this.printed.replaceChildren(
      ...parts.map((part) => this.#table([...keys, ...part], filled(part), false)),
      element("p", { className: "hint" }, filters + this.#count(rows)),
    );
  }
}

function contentOf(column, row) {
  const cell = column.cell(row);
  if (column.kind === "note") {
    const open = () => showDialog("Note", element("p", {}, cell.text));
    return [cell.text && button("noted", open, cell.text)];
  }
  if (cell.measure) return [measureButton(cell.measure, cell.text)];
  const parts = [
    cell.text,
    cell.error && element("small", {}, ` ± ${cell.error}`),
    cell.marks && element("b", {}, cell.marks),
  ];
  if (!cell.series || !(cell.note || cell.marks || cell.level)) return parts;
  return [button("noted", () => showCell(cell), ...parts)];
}

// One of the tables of page_tables.py.
function sideTable(root, name) {
  const { columns, caption } = DATA.tables[name];
  const withCells = columns.map((column) => {
    const ranks = new Map(column.options?.map((text, rank) => [text, rank]));
    const cell = (row) => {
      const text = textAt(column.texts, row);
      const value = column.values ? arrayAt(column.values)[row] : ranks.get(text);
      return { text, value, measure: textAt(column.measures, row) };
    };
    return { ...column, cell };
  });
  return new Table(root, {
    name,
    rows: range(arrayAt(columns[0].texts).length),
    columns: withCells,
    caption,
  });
}

// The tables of the summary: a row for each run, or a row for each value.

function keyColumn(key, runOf = (run) => run) {
  return {
    title: key.name,
    kind: key.leading ? "key" : "text",
    options: key.leading ? key.values : undefined,
    cell: (row) => ({ text: valueOf(key, runOf(row)), value: key.levels[runOf(row)] }),
  };
}

function seriesColumn(series) {
  const { label, measure } = series;
  return {
    title: label,
    kind: "number",
    measure,
    means: true,
    series,
    cell: (run) => series.cell(run),
  };
}

// The runs and values that the opening sentences quote.
function openingTable(root) {
  const { runs, columns } = DATA.opening;
  const byId = DATA.opening.byId && !RUN_ID.leading;
  return new Table(root, {
    name: "overview",
    rows: runs,
    columns: [
      ...LEADING.map((key) => keyColumn(key)),
      ...columns.map((place) => seriesColumn(SERIES[place])),
      ...(byId ? [keyColumn(RUN_ID)] : []),
    ],
    caption:
      RUNS.length > runs.length
        ? `The runs that are named above, of ${counted(RUNS.length, "run")}.`
        : "",
    plain: true,
  });
}

function runTable(root, commandRoot) {
  const keys = KEYS.map((key) => keyColumn(key));
  const titles = Object.keys(DATA.views);
  const view = element("select", { name: "columns" }, ...titles.map((title) => new Option(title)));
  const columns = () => [
    ...keys.filter((column) => column.kind === "key"),
    ...DATA.views[view.value].map((place) => seriesColumn(SERIES[place])),
    ...keys.filter((column) => column.kind !== "key"),
  ];
  const onChange = (table) => {
    const hasRow = (series) => table.shown.some((run) => series.cell(run).status);
    const series = table.columns
      .map((column) => column.series)
      .filter((each) => each && hasRow(each));
    const words = ["--measures", distinct(series.map((each) => each.word)).join(",")];
    const command = commandLine("table", [...words, ...whereOptions(table.choices, table.shown)]);
    const purpose = "This table in Markdown, or with --format latex for a paper:";
    commandRoot.replaceChildren(...(series.length ? commandBox(purpose, command) : []));
  };
  const table = new Table(root, {
    name: "runs",
    rows: RUNS,
    columns: columns(),
    onChange,
    printedRows: 200,
  });
  view.onchange = () => table.setColumns(columns());
  find(".controls", root).prepend(labelled("columns", view));
  return table;
}

function valueTable(root) {
  const rows = SERIES.flatMap((series) =>
    Array.from(arrayAt(series.data.runs), (run) => ({ series, run })),
  );
  const field = (title, kind, name) => ({
    title,
    kind,
    cell: ({ series, run }) => {
      const text = String(series.cell(run)[name]);
      return { text, value: kind === "number" && text ? Number(text) : NaN };
    },
  });
  const statuses = SERIES.flatMap(({ data }) =>
    distinct(arrayAt(data.status)).map((at) => DATA.texts[at]),
  );
  const hasNulls = SERIES.some((series) => series.data.null);
  const columns = [
    {
      title: "measure",
      kind: "key",
      options: SERIES.map((series) => series.label),
      cell: ({ series }) => ({ text: series.label, measure: series.measure }),
    },
    ...(RUNS.length > 1 ? LEADING.map((key) => keyColumn(key, (row) => row.run)) : []),
    { title: "mean", kind: "number", means: true, cell: ({ series, run }) => series.cell(run) },
    ...(hasNulls ? [field("null", "number", "level"), field("p", "number", "p")] : []),
    field("seeds", "number", "seeds"),
    { ...field("status", "text", "status"), options: distinct(statuses) },
    field("note", "note", "note"),
  ];
  return new Table(root, { name: "values", rows, columns });
}

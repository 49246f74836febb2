// A chart of some series against a key, against another series, or along training.
//
// A view has `series`, `runs`, `x` ({key}, {series} or {time}), the keys to split `by`, `logx`,
// `logy`, and the y axis' `title`. One series takes its colours from `by`. Several have one each.

const MOST_LINES = 12; // of one series. More are drawn faintly, and without their errors
const MOST_BARS = 60;
const MOST_MEDIANS = 30;

const titleOf = (x) => x.key?.name ?? x.series?.label ?? x.time;

// Runs lie on one line if they agree in all keys but those that change together with the x axis'.
function lineOf(x, run) {
  if (!x.key) return x.time ? run : 0;
  const others = LEADING.filter((key) => key.axis !== x.key.axis && x.key !== RUN_ID);
  return others.map((key) => key.levels[run]).join();
}

function pointsOf({ series, runs, x }) {
  if (x.time) return series.flatMap((each) => each.curves(new Set(runs), x.time));
  const place = (run) => x.key.numbers?.[x.key.levels[run]] ?? x.key.levels[run];
  return series.flatMap((each) =>
    runs.map((run) => {
      const cell = each.cell(run);
      const { value: y, stderr, marks } = cell;
      return {
        series: each,
        run,
        cell,
        x: x.key ? place(run) : x.series.cell(run).value,
        y,
        stderr,
        marks,
      };
    }),
  );
}

// The least and the greatest of the finite values.
function extent(values) {
  const finite = values.filter(Number.isFinite);
  return [Math.min, Math.max].map((pick) => finite.reduce((a, b) => pick(a, b), finite[0]));
}

// Whether the values are positive, and spread over a wider range than `ratio`.
function wantsLog(values, ratio) {
  const [low, high] = extent(values);
  return low > 0 && high / low >= ratio;
}

const keyWantsLog = (key) => key?.numbers?.length > 2 && wantsLog(key.numbers, 8);

// The runs grouped by their values of `keys`: each group's name, and each run's group.
function groupsOf(runs, keys) {
  const order = (a, b) => keys.reduce((found, key) => found || key.levels[a] - key.levels[b], 0);
  const nameOf = (run) => keys[0]?.names?.[keys[0].levels[run]] ?? settingsOf(keys, run).join(", ");
  const groups = [...groupBy([...runs].sort(order), nameOf)];
  const places = new Map(
    groups.flatMap(([, members], place) => members.map((run) => [run, place])),
  );
  return { names: groups.map(([name]) => name), placeOf: (point) => places.get(point.run) };
}

// Each point's colour, dashes and shape, and the legend of those that `drawn` points have.
function stylesOf({ series, runs, x, by }, drawn) {
  const several = series.length > 1;
  const colours = several
    ? { names: series.map((each) => each.label), placeOf: (point) => series.indexOf(point.series) }
    : groupsOf(runs, by);
  // Dashes tell apart what the colours leave, if there are enough of them.
  const taken = [x.key, ...(several ? [] : by)].map((key) => key?.axis);
  const rest = taken.includes(RUN_ID.axis)
    ? []
    : LEADING.filter((key) => !taken.includes(key.axis));
  const dashes = [rest, several ? by : [], []]
    .map((keys) => groupsOf(runs, keys))
    .find(({ names }) => names.length <= DASHES.length);
  const style = (colour, place) => ({ colour, dash: DASHES[place], shape: SHAPES[place] });
  const count = colours.names.length;
  const styles = range(count).map((i) =>
    dashes.names.map((_, place) => style(colourOf(i, count), place)),
  );
  // A ramp of many colours is explained by a few of them.
  const listed =
    count > COLOURS.length ? range(4).map((i) => Math.round((i * (count - 1)) / 3)) : range(count);
  const used = ({ placeOf }) => new Set(drawn.map(placeOf));
  const [usedColours, usedDashes] = [used(colours), used(dashes)];
  const legend = [
    ...listed
      .filter((i) => count > COLOURS.length || usedColours.has(i))
      .map((i) => [colours.names[i], styles[i][0]]),
    ...range(dashes.names.length > 1 ? dashes.names.length : 0)
      .filter((place) => usedDashes.has(place))
      .map((place) => [dashes.names[place], style("#57606a", place)]),
  ];
  const styleOf = (point) => styles[colours.placeOf(point)][dashes.placeOf(point)];
  return { legend: legend.filter(([name]) => name), styleOf };
}

function datasetOf(data, { colour, dash, shape }, options) {
  const look = {
    borderColor: colour,
    backgroundColor: colour,
    borderDash: dash,
    pointStyle: shape,
  };
  return {
    data,
    ...look,
    borderWidth: 2,
    pointRadius: 4,
    pointHoverRadius: 6,
    pointBorderWidth: 0,
    ...options,
  };
}

function median(values) {
  const sorted = Float64Array.from(values).sort();
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

// The datasets for Chart.js, and a sentence on what they show.
function layOut(view, points, styleOf) {
  const { x } = view;
  const lines = new Map(view.runs.map((run) => [run, lineOf(x, run)]));
  const count = distinct(points.map((point) => lines.get(point.run))).length;
  const styled = [...groupBy(points, styleOf)];
  const linesIn = (part) => [...groupBy(part, (point) => lines.get(point.run)).values()];
  const byX = (a, b) => a.x - b.x;
  const few = count <= (view.series.length > 1 && x.key ? DASHES.length : MOST_LINES);
  if (x.time && few) {
    const options = (line) => ({
      showLine: true,
      pointRadius: line.length > 1 ? 0 : 4,
      errors: "band",
    });
    const datasets = styled.flatMap(([style, part]) =>
      linesIn(part).map((line) => datasetOf(line, style, options(line))),
    );
    return [datasets, "A line is a run's mean over seeds, and its band is ± one standard error."];
  }
  if (x.time) {
    // One dataset with breaks is drawn much faster than one for each run.
    const datasets = styled.map(([style, part]) => {
      const data = linesIn(part).flatMap((line) => [...line, { x: line[0].x, y: NaN }]);
      const look = { borderColor: faded(style.colour, count > 100 ? 0.25 : 0.6), borderWidth: 1 };
      return datasetOf(data, style, { showLine: true, pointRadius: 0, ...look });
    });
    return [datasets, "A line is a run's mean over seeds."];
  }
  if (few && points.length <= MOST_BARS * view.series.length) {
    const options = (line) => ({
      showLine: Boolean(x.key?.numbers) && line.length > 1,
      errors: "bars",
    });
    const datasets = styled.flatMap(([style, part]) =>
      linesIn(part).map((line) => datasetOf(line.sort(byX), style, options(line))),
    );
    return [datasets, "A point is a run's mean over seeds, and its bar is ± one standard error."];
  }
  const datasets = styled.map(([style, part]) =>
    datasetOf(part, style, {
      pointRadius: 2.5,
      backgroundColor: faded(style.colour, points.length > 300 ? 0.2 : 0.45),
    }),
  );
  if (few || !x.key || x.key.values.length > MOST_MEDIANS)
    return [datasets, "A point is a run's mean over seeds."];
  for (const [style, part] of styled) {
    const columns = groupBy(
      part.filter((point) => Number.isFinite(point.y)),
      (point) => point.x,
    );
    const data = [...columns].map(([at, same]) => {
      return { ...same[0], x: at, y: median(same.map((point) => point.y)), medianOf: same.length };
    });
    datasets.unshift(
      datasetOf(data.sort(byX), style, { showLine: Boolean(x.key.numbers), pointRadius: 5 }),
    );
  }
  return [
    datasets,
    "A small point is a run's mean over seeds, and a large one is the median over the runs at that value.",
  ];
}

// Names have no lines between them, so the styles stand side by side.
function dodge(points, styleOf) {
  const styles = distinct(points.map(styleOf));
  const step = Math.min(0.12, 0.6 / styles.length);
  for (const point of points)
    point.x += (styles.indexOf(styleOf(point)) - (styles.length - 1) / 2) * step;
}

// The limits of a linear y axis that has room for the errors too.
function roomForErrors(datasets) {
  const ends = datasets
    .flatMap(({ data, errors }) => data.map(({ y, stderr }) => [y, (errors && stderr) || 0]))
    .flatMap(([y, error]) => [y - error, y + error]);
  const [low, high] = extent(ends);
  const margin = (high - low) / 25;
  return margin > 1e-9 * Math.abs(high) ? { min: low - margin, max: high + margin } : {};
}

function hoverLines({ x }, point) {
  const { series, run, cell, medianOf } = point;
  if (medianOf) {
    const median = `${series.label}: ${rounded(point.y, 3)}`;
    return [median, `median of ${counted(medianOf, "run")}`, ...settingsOf([x.key], run)];
  }
  const error = point.stderr > 0 ? rounded(point.stderr, 2) : "";
  const value = cellText(cell ?? { text: rounded(point.y), error, marks: point.marks });
  const across = x.series ? cellText(x.series.cell(run)) : rounded(point.x, 7);
  return [
    `${series.label}: ${value}`,
    ...(x.key ? [] : [`${titleOf(x)}: ${across}`]),
    ...settingsOf(distinct([...LEADING, x.key].filter(Boolean)), run),
    ...meaningsOf(point.marks),
  ];
}

class Plot {
  // `root` is a figure with a canvas, a caption and a place for buttons.
  constructor(root, name) {
    this.canvas = find("canvas", root);
    this.caption = find("figcaption", root);
    find(".actions", root).append(
      button("action png", () => save(`${name}.png`, this.chart.toBase64Image()), "Save PNG"),
      button("action save", () => saveSheet(name, this.#lines()), "Save CSV"),
    );
    addEventListener("beforeprint", () => this.chart.resize(640, 300));
    addEventListener("afterprint", () => this.chart.resize());
  }

  draw(view) {
    const { x, logx, logy } = view;
    const all = pointsOf(view).filter((point) => Number.isFinite(point.x));
    this.view = view;
    this.points = all.filter((point) => Number.isFinite(point.y));
    const fits = (point) => Number.isFinite(point.y) && !(logy && point.y <= 0);
    // A value that cannot be drawn breaks its line.
    const points = all
      .filter((point) => !(logx && point.x <= 0))
      .map((point) => ({ ...point, y: fits(point) ? point.y : NaN }));
    const { legend, styleOf } = stylesOf(view, this.points);
    const names = x.key && !x.key.numbers ? (x.key.names ?? x.key.values) : null;
    if (names) dodge(points, styleOf);
    const [datasets, meaning] = layOut(view, points, styleOf);
    const drawn = points.filter((point) => Number.isFinite(point.y));
    const stops = x.key?.numbers && distinct(drawn.map((point) => point.x)).sort((a, b) => a - b);
    const [min, max] = extent(drawn.map((point) => point.x));
    const scales = {
      x: {
        ...axisOf({ title: titleOf(x), log: logx, names, stops }),
        ...(x.time && min < max && { min, max }),
      },
      y: { ...axisOf({ title: view.title, log: logy }), ...(!logy && roomForErrors(datasets)) },
    };
    this.chart?.destroy();
    this.chart = new Chart(this.canvas, {
      type: "scatter",
      data: { datasets },
      options: {
        ...optionsOf(
          view,
          legend,
          datasets.some((each) => each.showLine),
        ),
        scales,
      },
      plugins: [errorsAndMarks],
    });
    this.canvas.ariaLabel = `${view.series.map((each) => each.label).join(", ")} against ${titleOf(x)}`;
    this.caption.textContent = [drawn.length ? meaning : "", ...this.#remarks(drawn)]
      .join(" ")
      .trim();
  }

  // What the chart leaves out, and what its marks mean.
  #remarks(drawn) {
    const { series, runs, x } = this.view;
    const lackOf = (each) => {
      if (x.time && !each.hasCurves) return "Measured only at the end of training";
      const own = new Set(this.points.filter((p) => p.series === each).map((p) => p.run));
      const lacking = runs.length - own.size;
      const what = x.time ? "curve" : "point";
      return lacking && `There is no ${what} for ${lacking} of ${counted(runs.length, "run")}`;
    };
    const remarks = [...groupBy(series, lackOf)].map(
      ([lack, same]) => lack && `${lack}: ${same.map((each) => each.label).join(", ")}.`,
    );
    const dropped = this.points.length - drawn.length;
    remarks.push(
      dropped && `The logarithmic axis leaves out ${counted(dropped, "point")} at or below 0.`,
    );
    remarks.push(x.time && DATA.thinned, !runs.length && "No run has these settings.");
    const marks = distinct(drawn.map((point) => point.marks)).join("");
    return [...remarks.filter(Boolean), ...meaningsOf(marks).map((meaning) => `${meaning}.`)];
  }

  #lines() {
    const { x } = this.view;
    const short = (value) => Number(value.toPrecision(7));
    return [
      [
        "measure",
        ...KEYS.map((key) => key.name),
        ...(x.key ? [] : [titleOf(x)]),
        "mean",
        "stderr",
        "marks",
      ],
      ...this.points.map((point) => [
        point.series.label,
        ...KEYS.map((key) => valueOf(key, point.run)),
        ...[...(x.key ? [] : [point.x]), point.y, point.stderr].map(short),
        point.marks,
      ]),
    ];
  }
}

function optionsOf(view, legend, hasLines) {
  const entry = ([text, { colour, dash, shape }]) => ({
    text: clipped(text, 42),
    fontColor: INK,
    fillStyle: colour,
    strokeStyle: colour,
    lineWidth: 2.5,
    lineDash: hasLines ? dash : [],
    pointStyle: hasLines ? "line" : shape,
  });
  const labels = { usePointStyle: true, boxHeight: 7, generateLabels: () => legend.map(entry) };
  if (hasLines) labels.pointStyleWidth = 26;
  const lines = (item) => hoverLines(view, item.raw).map((line) => clipped(line, 48));
  return {
    maintainAspectRatio: false,
    devicePixelRatio: Math.max(2, devicePixelRatio),
    layout: { padding: { top: 10, right: 12, left: 4, bottom: 4 } },
    interaction: { mode: "nearest", intersect: false },
    plugins: {
      legend: { display: legend.length > 0, position: "bottom", onClick: null, labels },
      tooltip: {
        displayColors: false,
        filter: (item) => item.raw.series && Number.isFinite(item.raw.y),
        callbacks: {
          title: ([item]) => (item ? lines(item)[0] : ""),
          label: () => [],
          beforeBody: ([item]) => (item ? lines(item).slice(1) : []),
        },
      },
    },
  };
}

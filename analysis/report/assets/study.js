// The study's numbers, as page_data.py wrote them. An array is decoded when it is first needed.
// A run is its place in the study's list of runs.

const DATA = JSON.parse(find("#data").textContent);
const TYPES = { u2: Uint16Array, u4: Uint32Array, f4: Float32Array, f8: Float64Array };
const decoded = new Map();

function arrayAt(place) {
  if (!decoded.has(place)) {
    const [type, base64] = DATA.texts[place].split(":");
    const text = atob(base64);
    const bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    decoded.set(place, new TYPES[type](bytes.buffer));
  }
  return decoded.get(place);
}

const textAt = (place, row) => (place === undefined ? "" : DATA.texts[arrayAt(place)[row]]);

const KEYS = DATA.keys;
const RUN_ID = KEYS.find((key) => key.name === "run");
const LEADING = KEYS.filter((key) => key.leading);
const RUNS = range(RUN_ID.levels.length);
const valueOf = (key, run) => key.values[key.levels[run]];
const settingsOf = (keys, run) => keys.map((key) => `${key.name}=${valueOf(key, run)}`);

// The options of `gapscope table` and `gapscope plot` for the runs that have the chosen values.
function whereOptions(choices, runs) {
  // A comma would split a value in two.
  if (choices.some(([, value]) => value.includes(","))) {
    return ["--where", `run=${runs.map((run) => valueOf(RUN_ID, run)).join(",")}`];
  }
  return choices.flatMap(([name, value]) => ["--where", `${name}=${value}`]);
}

// One measure in one variant. Where losses differ, each kind of loss has a series of its own.
class Series {
  #rows;
  #cells;

  constructor(data) {
    this.data = data;
    this.measure = data.measure;
    this.label = data.label;
    this.word = data.variant === "standard" ? data.measure : `${data.measure}:${data.variant}`;
    // A run has rows of another variant only where that differs, so its standard ones stand in.
    this.standIn = data.variant === "standard" ? null : data.standard;
  }

  // By run, the place of its own row.
  get rows() {
    return (this.#rows ??= new Map(Array.from(arrayAt(this.data.runs), (run, row) => [run, row])));
  }

  get hasCurves() {
    return Boolean(this.data.curves);
  }

  cell(run) {
    const row = this.rows.get(run);
    if (row === undefined) return this.#absent(run);
    const { data } = this;
    this.#cells ??= DATA.texts[data.cells].split(",");
    const [text, error = "", marks = ""] = this.#cells[row].split(" ");
    const [value, stderr, seeds] = [data.mean, data.stderr, data.seeds].map(
      (at) => arrayAt(at)[row],
    );
    const [status, note, level, p] = [data.status, data.note, data.null, data.p_value].map((at) =>
      textAt(at, row),
    );
    return { series: this, run, text, error, marks, value, stderr, seeds, status, note, level, p };
  }

  #absent(run) {
    if (SERIES[this.standIn]?.rows.has(run)) {
      const cell = SERIES[this.standIn].cell(run);
      const note = `This run has no ${this.data.variant} value of its own, so this is the standard one.`;
      return { ...cell, series: this, note: `${note} ${cell.note}`.trim() };
    }
    const [state, reason] = DATA.missing[run] ?? ["–", 0];
    const note = DATA.texts[reason];
    return { series: this, run, text: state, error: "", marks: "", value: NaN, stderr: NaN, note };
  }

  // The points along training of the runs in the set `runs`. `time` is "epoch" or "step".
  curves(runs, time) {
    if (!this.hasCurves) return [];
    const { curves } = this.data;
    const [owners, xs, ys, errors] = [curves.runs, curves[time], curves.mean, curves.stderr].map(
      arrayAt,
    );
    const points = [];
    owners.forEach((run, i) => {
      if (!runs.has(run)) return;
      points.push({
        series: this,
        run,
        x: xs[i],
        y: ys[i],
        stderr: errors[i],
        marks: textAt(curves.marks, i),
      });
    });
    const others = new Set([...runs].filter((run) => !this.rows.has(run)));
    const borrowed = SERIES[this.standIn]?.curves(others, time) ?? [];
    return points.concat(borrowed.map((point) => ({ ...point, series: this })));
  }
}

const SERIES = DATA.series.map((data) => new Series(data));
const MEASURED = SERIES.filter((series) => series.data.measured);
const cellText = (cell) => `${cell.text}${cell.error ? ` ± ${cell.error}` : ""}${cell.marks ?? ""}`;
const meaningsOf = (marks) =>
  Object.entries(DATA.marks)
    .filter(([mark]) => marks.includes(mark))
    .map((entry) => entry.join(" "));

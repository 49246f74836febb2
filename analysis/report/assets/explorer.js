// The chart that opens the page, and the one whose measure and axes the reader chooses.

const MOST_COLOURS = 24; // that `gapscope plot` accepts

function openingPlot(root) {
  const key = KEYS.find((each) => each.name === DATA.opening.key);
  const series = DATA.opening.drawn.map((place) => SERIES[place]);
  const view = {
    series,
    runs: RUNS,
    by: [],
    title: DATA.opening.unit,
    x: { key },
    logx: keyWantsLog(key),
  };
  if (DATA.opening.inTime) {
    const name = series[0].measure.replace("test", "train");
    const { loss_kind: kind } = series[0].data;
    const training = MEASURED.find((each) => each.word === name && each.data.loss_kind === kind);
    // With a line for each of several runs, the gap is left to be read between the two.
    const shown = RUNS.length > 1 ? series.slice(0, 1) : series;
    const curves = [...shown, training].filter((each) => each?.hasCurves);
    if (curves[0]?.curves(new Set(RUNS), "epoch").length > 1) {
      Object.assign(view, { series: distinct(curves), x: { time: "epoch" } });
    }
  }
  new Plot(root, "overview").draw(view);
}

class Explorer {
  constructor(root) {
    this.root = root;
    this.plot = new Plot(find("figure", root), "chart");
    const option = (series) => new Option(series.label, SERIES.indexOf(series));
    const group = (label, options) => options.length && element("optgroup", { label }, ...options);
    const select = (name, ...options) => element("select", { name }, ...options);
    const isGap = (series) => series.data.gap;
    const measures = () => [
      group("gaps", MEASURED.filter(isGap).map(option)),
      group("bounds", MEASURED.filter((series) => series.data.bounds).map(option)),
      group(
        "other measures",
        MEASURED.filter((series) => !isGap(series) && !series.data.bounds).map(option),
      ),
    ];
    const keys = (prefix) => KEYS.map((key, place) => new Option(key.name, `${prefix}${place}`));
    const times = MEASURED.some((series) => series.hasCurves) ? ["epoch", "step"] : [];
    const inputs = (this.inputs = {
      measure: select("measure", ...measures()),
      against: select(
        "against",
        group("keys", keys("key ")),
        group(
          "along training",
          times.map((time) => new Option(time)),
        ),
        ...measures(),
      ),
      beside: select("beside", new Option("nothing", ""), ...measures()),
      "split by": select("split", new Option("nothing", ""), ...keys("")),
      "log x": element("input", { type: "checkbox", name: "logx" }),
      "log y": element("input", { type: "checkbox", name: "logy" }),
    });
    this.filters = LEADING.filter((key) => key.values.length > 1).map((key) => {
      const options = key.values.map((text, level) => new Option(text, level));
      return [key, select(key.name, new Option("all", ""), ...options)];
    });
    find(".choices", root).append(...Object.entries(inputs).map((entry) => labelled(...entry)));
    find(".filters", root).append(
      ...this.filters.map(([key, input]) => labelled(`only ${key.name}`, input)),
    );
    root.addEventListener("change", ({ target }) => {
      this.#draw([inputs.measure, inputs.against, inputs.beside].includes(target), target);
    });
    document.addEventListener("explore", ({ detail }) => {
      inputs.measure.value = SERIES.indexOf(detail);
      this.#draw(true, inputs.measure);
      root.scrollIntoView();
      inputs.measure.focus({ preventScroll: true });
    });
    const first = SERIES[DATA.opening.drawn.find((place) => isGap(SERIES[place]))];
    this.mainKey = KEYS.findIndex((key) => key.name === DATA.opening.key);
    inputs.measure.value = SERIES.indexOf(first);
    inputs.against.value =
      RUNS.length <= MOST_COLOURS && times.length ? "epoch" : `key ${this.mainKey}`;
    this.#draw(true, inputs.measure);
  }

  // With `afresh` the scales and the split follow the data. `changed` is the reader's last choice.
  #draw(afresh, changed) {
    const {
      measure,
      against,
      beside,
      "split by": split,
      "log x": logx,
      "log y": logy,
    } = this.inputs;
    const first = SERIES[measure.value];
    if (changed === measure && !first.hasCurves && this.#x().time)
      against.value = `key ${this.mainKey}`;
    this.#keepToOneLoss(first);
    const x = this.#x();
    const series = distinct([first, SERIES[beside.value]].filter(Boolean));
    const chosen = this.filters.filter(([, input]) => input.value !== "");
    const runs = RUNS.filter((run) =>
      chosen.every(([key, input]) => key.levels[run] === Number(input.value)),
    );
    const free = LEADING.filter((key) => key.axis !== x.key?.axis && key.values.length > 1);
    const view = { series, runs, x, title: series.map((each) => each.label).join(" and ") };
    if (afresh) {
      const points = pointsOf(view);
      logx.checked = x.key
        ? keyWantsLog(x.key)
        : wantsLog(
            points.map((point) => point.x),
            100,
          );
      logy.checked = wantsLog(
        points.map((point) => point.y),
        100,
      );
    }
    if (!this.splitChosen && !(this.splitChosen = changed === split)) {
      const main = KEYS[this.mainKey];
      const options = x.key === RUN_ID ? [] : main.names && !x.key ? [main] : free;
      split.value = options.length ? KEYS.indexOf(options.includes(main) ? main : options[0]) : "";
    }
    logx.disabled = Boolean(x.key && !x.key.numbers);
    Object.assign(view, {
      by: [KEYS[split.value]].filter(Boolean),
      logx: logx.checked && !logx.disabled,
    });
    view.logy = logy.checked;
    this.plot.draw(view);
    find(".about", this.root).replaceChildren(
      ...distinct([...series, x.series].filter(Boolean).map((each) => each.measure)).flatMap(
        (name) => [element("h3", {}, name), explanationOf(name)],
      ),
    );
    this.#showCommand(
      view,
      chosen.map(([key, input]) => [key.name, key.values[input.value]]),
    );
  }

  #x() {
    const { value } = this.inputs.against;
    if (value.startsWith("key ")) return { key: KEYS[value.slice(4)] };
    return SERIES[value] ? { series: SERIES[value] } : { time: value };
  }

  // Losses of different kinds never share an axis.
  #keepToOneLoss(first) {
    const { beside } = this.inputs;
    for (const option of beside.options) {
      const kinds = [first, SERIES[option.value]].map((series) => series?.data.loss_kind);
      option.disabled = kinds.every(Boolean) && kinds[0] !== kinds[1];
    }
    if (beside.selectedOptions[0].disabled) beside.value = "";
  }

  #showCommand({ series, runs, x, by, logx, logy }, choices) {
    const root = find(".commands", this.root);
    const colours = x.series
      ? runs.map((run) => by[0]?.levels[run])
      : runs.map((run) => lineOf(x, run));
    const hue = by.filter((key) => key.axis !== x.key?.axis);
    if (!series.every((each) => this.plot.points.some((point) => point.series === each))) {
      root.replaceChildren();
    } else if (distinct(colours).length > MOST_COLOURS) {
      const hint = "Choose fewer runs to get the command that draws this chart for a paper.";
      root.replaceChildren(element("p", { className: "hint" }, hint));
    } else {
      const words = [
        "--x",
        x.series?.word ?? titleOf(x),
        "--y",
        series.map((each) => each.word).join(","),
      ];
      words.push(...hue.flatMap((key) => ["--hue", key.name]), ...whereOptions(choices, runs));
      words.push(
        ...[series.length > 1 && "--overlay", logx && "--logx", logy && "--logy"].filter(Boolean),
      );
      root.replaceChildren(
        ...commandBox("These values as plot.pdf, for a paper:", commandLine("plot", words)),
      );
    }
  }
}

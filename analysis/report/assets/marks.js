// How a chart looks: its colours, its axes, and the errors and marks that Chart.js does not draw.

// After Okabe and Ito, whose colours stay apart under colour blindness.
const COLOURS = [
  "#0072b2",
  "#d55e00",
  "#009e73",
  "#cc79a7",
  "#e69f00",
  "#56b4e9",
  "#444444",
  "#8c6d31",
];
const DASHES = [[], [7, 4], [2, 3], [9, 3, 2, 3]];
const SHAPES = ["circle", "rect", "triangle", "rectRot"];
const INK = "#1c2128";
const MOST_TICKS = 10;
const MOST_NAMES = 16;
const TICK_PIXELS = 55;

Object.assign(Chart.defaults, { color: INK, borderColor: "#e8ebee", animation: false });
Object.assign(Chart.defaults.font, { family: "system-ui, sans-serif", size: 13 });

// More values than there are colours get a ramp from blue through purple to orange.
function colourOf(place, count) {
  if (count <= COLOURS.length) return COLOURS[place];
  return `hsl(${Math.round(205 + (185 * place) / (count - 1))}, 70%, 45%)`;
}

const faded = (colour, alpha) => Chart.helpers.color(colour).alpha(alpha).rgbString();
const clipped = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

function rounded(value, digits = 4) {
  const short = Number(value.toPrecision(digits));
  const plain = short === 0 || (Math.abs(short) >= 1e-4 && Math.abs(short) < 1e6);
  return plain ? String(short) : short.toExponential().replace("+", "");
}

// Powers of ten, with more values between them on a short axis.
function logTicks({ min, max, ticks }) {
  const [low, high] = [Math.floor(Math.log10(min)), Math.ceil(Math.log10(max))];
  const factors = high - low > 4 ? [1] : [1, 2, 5];
  const every = Math.ceil((high - low) / MOST_TICKS);
  const powers = range(high - low + 1).filter((place) => place % every === 0);
  const values = powers.flatMap((place) =>
    factors.map((factor) => Number(`${factor}e${low + place}`)),
  );
  const inside = values.filter((value) => value >= min && value <= max);
  return inside.length > 2 ? inside.map((value) => ({ value })) : ticks;
}

// Ticks at those of the sorted `values` that lie a `share` of the axis beyond the one before.
function spaced(values, log, share) {
  const place = log ? Math.log : Number;
  const least = share * (place(values.at(-1)) - place(values[0]));
  const kept = [values[0]];
  for (const value of values) if (place(value) - place(kept.at(-1)) >= least) kept.push(value);
  return kept.map((value) => ({ value }));
}

// `names` label the places 0, 1, 2 and so on, and `stops` are the only values that need a tick.
function axisOf({ title, log, names, stops }) {
  const axis = {
    type: log ? "logarithmic" : "linear",
    title: { display: true, text: clipped(title, 48) },
    ticks: {
      maxRotation: names ? 60 : 0,
      autoSkipPadding: 8,
      includeBounds: false,
      callback: (value) => rounded(value, 6),
    },
  };
  if (names) {
    Object.assign(axis, { min: -0.5, max: names.length - 0.5 });
    // A name that is skipped cannot be read off its neighbours, as a number can.
    axis.ticks.autoSkip = names.length > MOST_NAMES;
    axis.ticks.minRotation = names.length > 2 && names.some((name) => name.length > 12) ? 30 : 0;
    axis.ticks.callback = (place) => clipped(names[place], 24);
    axis.afterBuildTicks = (scale) => (scale.ticks = names.map((_, value) => ({ value })));
  } else if (stops?.length > 1) {
    const [low, high] = [stops[0], stops.at(-1)];
    const margin = log ? (high / low) ** 0.06 : (high - low) * 0.06;
    Object.assign(
      axis,
      log ? { min: low / margin, max: high * margin } : { min: low - margin, max: high + margin },
    );
    axis.afterBuildTicks = (scale) => {
      if (stops.length <= MOST_TICKS)
        scale.ticks = spaced(stops, log, TICK_PIXELS / scale.maxWidth);
      else if (log) scale.ticks = logTicks(scale);
    };
  } else if (log) {
    axis.afterBuildTicks = (scale) => (scale.ticks = logTicks(scale));
  }
  return axis;
}

// A dataset's `errors` are "bars" or "band". The canvas is white, also when it is saved.
const errorsAndMarks = {
  id: "errorsAndMarks",
  beforeDraw({ ctx, width, height }) {
    ctx.save();
    ctx.fillStyle = "#fff";
    ctx.fillRect(0, 0, width, height);
    ctx.restore();
  },
  beforeDatasetsDraw({ ctx, data, scales, chartArea: area }) {
    const pixel = (value) =>
      scales.y.type === "logarithmic" && value <= 0
        ? area.bottom
        : scales.y.getPixelForValue(value);
    Chart.helpers.clipArea(ctx, area);
    for (const { data: points, errors, borderColor } of data.datasets.filter(
      (each) => each.errors,
    )) {
      const spans = points
        .filter((point) => Number.isFinite(point.y + point.stderr))
        .map(({ x, y, stderr }) => [
          scales.x.getPixelForValue(x),
          pixel(y - stderr),
          pixel(y + stderr),
        ]);
      ctx.beginPath();
      if (errors === "band") {
        for (const [x, low] of spans) ctx.lineTo(x, low);
        for (const [x, , high] of spans.reverse()) ctx.lineTo(x, high);
        ctx.fillStyle = faded(borderColor, 0.13);
        ctx.fill();
        continue;
      }
      for (const [x, low, high] of spans) {
        ctx.rect(x - 0.6, high, 1.2, low - high);
        for (const y of [low, high]) ctx.rect(x - 3, y - 0.6, 6, 1.2);
      }
      ctx.fillStyle = borderColor;
      ctx.fill();
    }
    Chart.helpers.unclipArea(ctx);
  },
  afterDatasetsDraw({ ctx, data, scales }) {
    ctx.save();
    Object.assign(ctx, { font: "bold 14px system-ui, sans-serif", fillStyle: INK });
    for (const dataset of data.datasets.filter((each) => each.errors)) {
      const points = dataset.errors === "band" ? dataset.data.slice(-1) : dataset.data;
      for (const { x, y, marks } of points.filter(
        (point) => point.marks && Number.isFinite(point.y),
      )) {
        ctx.fillText(marks, scales.x.getPixelForValue(x) + 5, scales.y.getPixelForValue(y) - 3);
      }
    }
    ctx.restore();
  },
};

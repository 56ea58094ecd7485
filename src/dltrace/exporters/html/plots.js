// Line plots over the range that the timeline shows.

const LINE_COLOURS = ["#5c7cf0", "#f59a23", "#25ae92", "#d6489f", "#8b5cf6", "#2aa7d8", "#a9794f", "#7f9c2c"];
const lineColour = (index) => LINE_COLOURS[index % LINE_COLOURS.length];
const PLOT_LEFT = 62;

function amount(value, unit) {
  const short = (number) => Number(number.toPrecision(3)).toLocaleString("en");
  if (unit === "percent") return `${short(value)}%`;
  if (unit !== "bytes" || !value) return short(value);
  const power = clamp(Math.floor(Math.log2(value) / 10), 0, 4);
  return `${short(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// The distance between grid lines, so that at most four of them reach the highest value.
function gridStep(plot) {
  if (plot.unit === "percent") return { step: 25, count: 4 };
  const highest = Math.max(1e-3, ...plot.lines.flatMap((line) => line.points.map((point) => point[1])));
  const unit = plot.unit === "bytes" ? 1024 ** Math.floor(Math.log2(highest) / 10) : 1;
  const step = roundUp(highest / unit / 4) * unit;
  return { step, count: Math.ceil(highest / step) };
}

function paintPlot(canvas, plot, { step, count }) {
  const { context, width, height } = surface(canvas);
  const bottom = height - 20;
  const xOf = (time) => PLOT_LEFT + ((time - view.start) / view.length) * (width - PLOT_LEFT);
  const yOf = (value) => bottom - (value / (step * count)) * (bottom - 8);
  context.textAlign = "right";
  for (let level = 0; level <= count; level++) {
    context.fillStyle = themed("line");
    context.fillRect(PLOT_LEFT, Math.round(yOf(level * step)), width, 1);
    context.fillStyle = themed("soft");
    context.fillText(amount(level * step, plot.unit), PLOT_LEFT - 8, yOf(level * step));
  }
  context.textAlign = "center";
  for (const [time, label] of view.ticks(width / 100)) {
    if (xOf(time) < width - 24) context.fillText(label, xOf(time), height - 7);
  }
  context.beginPath();
  context.rect(PLOT_LEFT, 0, width, bottom + 2);
  context.clip();
  context.lineWidth = 1.6;
  context.lineJoin = "round";
  plot.lines.forEach(({ points }, index) => {
    context.strokeStyle = context.fillStyle = lineColour(index);
    context.setLineDash(index < LINE_COLOURS.length ? [] : [4, 3]);
    context.beginPath();
    for (const [time, value] of points) context.lineTo(xOf(time), yOf(value));
    context.stroke();
    const [time, value] = points.at(-1);
    context.beginPath();
    context.arc(xOf(time), yOf(value), 2.5, 0, 2 * Math.PI);
    context.fill();
  });
}

function valuesAt(plot, time) {
  const slack = view.length / 50;
  const reaching = plot.lines.filter(({ points }) => points[0][0] - slack <= time && time <= points.at(-1)[0] + slack);
  const values = reaching.map(({ name, points }) => {
    const nearest = points.reduce((a, b) => (Math.abs(b[0] - time) < Math.abs(a[0] - time) ? b : a));
    return `${name}: ${amount(nearest[1], plot.unit)}`;
  });
  return values.length ? [clock(time, view.length / 200), ...values].join("\n") : "";
}

for (const plot of data.plots) {
  const [card, canvas, legend] = [element("article", "card plot"), element("canvas"), element("div", "legend")];
  plot.lines.forEach(({ name }, index) => {
    const [entry, key] = [element("span", "", name), element("i", "key")];
    const colour = lineColour(index);
    const dashed = `linear-gradient(90deg, ${colour} 35%, transparent 35% 65%, ${colour} 65%)`;
    key.style.background = index < LINE_COLOURS.length ? colour : dashed;
    entry.prepend(key);
    legend.append(entry);
  });
  card.append(element("h3", "", plot.title), canvas, legend);
  byId("plot-grid").append(card);
  canvas.addEventListener("pointermove", (event) => {
    const share = (event.offsetX - PLOT_LEFT) / (canvas.clientWidth - PLOT_LEFT);
    showTip(event, share < 0 ? "" : valuesAt(plot, view.start + share * view.length));
  });
  canvas.addEventListener("pointerleave", (event) => showTip(event, ""));
  const grid = gridStep(plot);
  view.painters.push(() => paintPlot(canvas, plot, grid));
}

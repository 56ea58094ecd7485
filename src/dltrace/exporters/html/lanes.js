// Lays the timeline's lanes out, and paints those that are in sight.

const [SHAPE, START, LENGTH, LINK, FACTS] = [0, 1, 2, 3, 4];
const GUTTER = 190; // for the lanes' names
const SEVERITY_COLOURS = { error: "error", warning: "warning", info: "accent" };
const shapeOf = (mark) => data.shapes[mark[SHAPE]];
const endOf = (mark) => mark[START] + Math.max(mark[LENGTH], 0);

class Lanes {
  constructor(canvas) {
    this.canvas = canvas;
    this.links = new Map(); // a worker's fork and its life, by their shared number
    this.height = 0;
    for (const lane of data.lanes) this.layOut(lane);
  }

  layOut(lane) {
    const isCompact = lane.brief || lane.role !== "trainer";
    lane.top = this.height;
    let next = lane.top + (isCompact ? 3 : 26);
    const seen = new Set();
    for (const row of lane.rows) {
      row.isFirst = !seen.has(row.track);
      seen.add(row.track);
      row.height = row.track === "collectives" ? 11 : 16;
      // A compact lane draws its tracks over each other.
      row.top = isCompact ? next : (next += row.height + 2) - row.height - 2;
      for (const mark of row.marks) {
        view.last = Math.max(view.last, endOf(mark) * 1.02);
        if (!mark[LINK]) continue;
        this.links.set(mark[LINK], { ...this.links.get(mark[LINK]), [shapeOf(mark).kind]: { mark, row } });
      }
    }
    lane.isCompact = isCompact;
    this.height = lane.bottom = next + (isCompact ? 19 : 2);
  }

  get scale() {
    return (this.canvas.clientWidth - GUTTER) / view.length;
  }

  xOf(time, scale = this.scale) {
    return GUTTER + (time - view.start) * scale;
  }

  // The marks of a row that touch a range. They are in order and never overlap.
  *within(row, start, end) {
    let [low, high] = [0, row.marks.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (endOf(row.marks[middle]) < start) low = middle + 1;
      else high = middle;
    }
    for (; low < row.marks.length && row.marks[low][START] <= end; low++) yield row.marks[low];
  }

  // The mark at a point. Of rows that share a place, the one drawn last wins.
  at(x, y) {
    const lane = data.lanes.find((each) => y < each.bottom);
    if (!lane || x < GUTTER) return null;
    const time = view.start + (x - GUTTER) / this.scale;
    const distance = (mark) => Math.max(mark[START] - time, time - endOf(mark), 0);
    for (const row of lane.rows.filter((each) => y >= each.top - 1 && y <= each.top + each.height + 1).reverse()) {
      const slack = (row.track === "events" ? 7 : 3) / this.scale;
      const near = [...this.within(row, time - slack, time + slack)];
      if (near.length) return { lane, row, mark: near.reduce((a, b) => (distance(b) <= distance(a) ? b : a)) };
    }
    return null;
  }

  paint(scrolled, selected) {
    const { context, width, height } = surface(this.canvas);
    const inSight = data.lanes.filter((lane) => lane.bottom > scrolled && lane.top < scrolled + height);
    context.translate(0, -scrolled);
    for (const lane of inSight) this.paintName(context, lane, width);
    context.beginPath();
    context.rect(GUTTER, scrolled, width, height);
    context.clip();
    context.font = `11px ${themed("sans")}`;
    context.fillStyle = themed("line");
    for (const [time] of view.ticks((width - GUTTER) / 110)) {
      context.fillRect(Math.round(this.xOf(time)), scrolled, 1, height);
    }
    const rows = inSight.flatMap((lane) => lane.rows);
    for (const row of rows.filter((each) => each.track !== "events")) this.paintRow(context, row, width);
    this.paintLinks(context);
    for (const row of rows.filter((each) => each.track === "events")) this.paintRow(context, row, width);
    if (selected) this.paintSelection(context, selected, width);
  }

  paintName(context, lane, width) {
    const isWorker = lane.role === "worker";
    context.fillStyle = themed("inset");
    context.fillRect(0, lane.top, GUTTER, lane.bottom - lane.top);
    context.fillStyle = themed("line");
    if (!isWorker && lane.top) context.fillRect(0, lane.top, width, 1);
    const [left, middle] = [isWorker ? 26 : 14, lane.top + (lane.isCompact ? 11.5 : 15)];
    context.font = `${isWorker || lane.brief ? 400 : 600} 12.5px ${themed("sans")}`;
    context.fillStyle = themed(lane.blamed ? "error" : "ink");
    const used = fitText(context, lane.name, left, middle, GUTTER - left - 8);
    context.font = `11px ${themed("sans")}`;
    context.fillStyle = themed("soft");
    fitText(context, lane.note, left + used + 8, middle, GUTTER - left - used - 12);
    for (const row of lane.isCompact ? [] : lane.rows.filter((each) => each.isFirst)) {
      context.fillText(row.track, 26, row.top + row.height / 2);
    }
  }

  paintRow(context, row, width) {
    const scale = this.scale;
    let [lastX, lastKind] = [-Infinity, ""];
    for (const mark of this.within(row, view.start - 8 / scale, view.start + view.length + 8 / scale)) {
      const shape = shapeOf(mark);
      const x = this.xOf(mark[START], scale);
      if (mark[LENGTH] >= 0) {
        const left = Math.max(x, GUTTER - 4);
        paintBar(context, mark, left, Math.min(this.xOf(endOf(mark), scale), width + 4) - left, row);
      } else if (x - lastX >= 1 || shape.kind !== lastKind) {
        paintInstant(context, mark, x, row);
        [lastX, lastKind] = [x, shape.kind];
      }
    }
  }

  paintLinks(context) {
    context.strokeStyle = themed("fork");
    context.globalAlpha = 0.35;
    context.beginPath();
    for (const { fork, life } of this.links.values()) {
      if (!fork || !life || life.mark[START] < view.start || fork.mark[START] > view.start + view.length) continue;
      context.moveTo(this.xOf(fork.mark[START]), fork.row.top + fork.row.height - 4);
      context.lineTo(this.xOf(life.mark[START]), life.row.top + life.row.height / 2);
    }
    context.stroke();
    context.globalAlpha = 1;
  }

  paintSelection(context, { mark, row }, width) {
    const margin = mark[LENGTH] >= 0 ? 1 : row.track === "events" ? 9 : 3;
    const [left, right] = [mark[START], endOf(mark)].map((time) => clamp(this.xOf(time), 0, width + 20));
    context.strokeStyle = themed("ink");
    context.lineWidth = 1.5;
    context.beginPath();
    context.roundRect(left - margin, row.top - 1, right - left + 2 * margin, row.height + 2, 4);
    context.stroke();
  }
}

// Writes as much as fits, and returns the width that it took.
function fitText(context, text, x, y, room) {
  const whole = context.measureText(text).width;
  const kept = Math.floor((text.length * room) / whole) - 2;
  if (whole > room && kept < 3) return 0;
  context.fillText(whole <= room ? text : `${text.slice(0, kept)}…`, x, y);
  return Math.min(whole, room);
}

function labelOf(mark) {
  const { kind, name, facts } = shapeOf(mark);
  const hasNumber = (kind === "batch" || kind === "load") && facts[0] === "batch";
  return hasNumber ? `${name} ${mark[FACTS]}` : name;
}

function paintBar(context, mark, x, width, row) {
  const { kind } = shapeOf(mark);
  const isDense = ["batch", "wait", "load"].includes(kind);
  context.fillStyle = themed(kind);
  if (width < 4) {
    // Bars thinner than a pixel blend, so a crowd of them shows its mix. A rare one must stay visible.
    context.fillRect(x, row.top, isDense ? width : Math.max(width, 2), row.height);
    return;
  }
  context.beginPath();
  context.roundRect(x, row.top, width - 0.75, row.height, isDense ? 2 : 3);
  context.fill();
  if (width > 48 && kind !== "life") {
    const isDark = ["batch", "load", "sync", "gc"].includes(kind);
    context.fillStyle = isDark ? "#fff" : kind === "wait" ? "#3a2500" : themed("ink");
    fitText(context, labelOf(mark), Math.max(x, GUTTER) + 5, row.top + row.height / 2 + 0.5, width - 12);
  }
}

function paintInstant(context, mark, x, row) {
  const { kind } = shapeOf(mark);
  const y = row.top + row.height / 2;
  const polygon = (...corners) => {
    for (const [right, down] of corners) context.lineTo(x + right, y + down);
    context.fill();
  };
  context.fillStyle = themed(kind === "finding" ? SEVERITY_COLOURS[mark[FACTS + 1]] : kind);
  context.beginPath();
  if (kind === "collective") context.fillRect(x - 0.6, row.top, 1.2, row.height);
  else if (kind === "fork") polygon([-4.5, -4], [4.5, -4], [0, 5]);
  else if (kind === "signal") polygon([0, -5], [5, 0], [0, 5], [-5, 0]);
  else if (kind === "error") polygon([0, -6], [6, 5], [-6, 5]);
  else {
    context.arc(x, y, 7, 0, 2 * Math.PI);
    context.fill();
    context.fillStyle = themed("card");
    if (kind === "finding") {
      context.fillRect(x - 1, y - 4, 2, 5);
      context.fillRect(x - 1, y + 2, 2, 2);
      return;
    }
    context.save();
    context.translate(x, y);
    context.rotate(Math.PI / 4);
    context.fillRect(-4, -0.9, 8, 1.8);
    context.fillRect(-0.9, -4, 1.8, 8);
    context.restore();
  }
}

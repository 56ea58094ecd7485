// The timeline's axis, and its response to the mouse and the keyboard.

function startTimeline() {
  const [canvas, scroller] = [byId("lanes"), byId("scroller")];
  const lanes = new Lanes(canvas);
  let selected = null;
  let drag = null;
  byId("extent").style.height = `${lanes.height + 4}px`;
  canvas.style.height = `${scroller.clientHeight}px`;

  function paintAxis() {
    const { context } = surface(byId("axis"));
    context.fillStyle = themed("inset");
    context.fillRect(0, 0, GUTTER, 26);
    for (const [time, label] of view.ticks((canvas.clientWidth - GUTTER) / 110)) {
      context.fillStyle = themed("line");
      context.fillRect(Math.round(lanes.xOf(time)), 6, 1, 20);
      context.fillStyle = themed("soft");
      context.fillText(label, lanes.xOf(time) + 5, 14);
    }
    byId("range").textContent = duration(view.length);
  }

  function factsOf({ lane, mark }) {
    const shape = shapeOf(mark);
    return [
      ["in", lane.name],
      ["at", clock(mark[START], 100)],
      ...(mark[LENGTH] >= 0 ? [["for", duration(mark[LENGTH])]] : []),
      ...(shape.site ? [["line", shape.site]] : []),
      ...shape.facts.map((name, index) => [name, mark[FACTS + index]]),
    ];
  }

  function select(found) {
    selected = found;
    const facts = factsOf(found).map(([name, value]) => {
      const fact = element("span");
      fact.append(element("small", "", name), String(value));
      return fact;
    });
    byId("selected").replaceChildren(element("b", "", labelOf(found.mark)), ...facts);
    view.repaint();
  }

  // The mark of one kind that begins closest to a link's time.
  function nearest({ time, kind }) {
    const wanted = (Number(time) - data.origin) * SECOND;
    let [best, least] = [null, Infinity];
    for (const lane of data.lanes) {
      for (const row of lane.rows) {
        for (const mark of row.marks) {
          const distance = Math.abs(mark[START] - wanted);
          if (distance < least && shapeOf(mark).kind === kind) [best, least] = [{ lane, row, mark }, distance];
        }
      }
    }
    return { wanted, found: least < 1000 ? best : null };
  }

  function reveal(found) {
    select(found);
    if (found.lane.bottom > scroller.scrollTop + scroller.clientHeight || found.lane.top < scroller.scrollTop) {
      scroller.scrollTop = found.lane.top - scroller.clientHeight / 2;
    }
  }

  const markUnder = (event) => lanes.at(event.offsetX, event.offsetY + scroller.scrollTop);
  const shareAt = (event) => clamp((event.offsetX - GUTTER) / (canvas.clientWidth - GUTTER), 0, 1);

  canvas.addEventListener("pointerdown", (event) => {
    drag = { x: event.clientX, y: event.clientY, start: view.start, top: scroller.scrollTop, hasMoved: false };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (drag) {
      drag.hasMoved ||= Math.hypot(event.clientX - drag.x, event.clientY - drag.y) > 3;
      if (!drag.hasMoved) return;
      view.show(drag.start - (event.clientX - drag.x) / lanes.scale, view.length);
      scroller.scrollTop = drag.top - (event.clientY - drag.y);
    }
    const found = drag ? null : markUnder(event);
    const length = found && found.mark[LENGTH] >= 0 ? ` · ${duration(found.mark[LENGTH])}` : "";
    canvas.style.cursor = found ? "pointer" : "";
    showTip(event, found ? labelOf(found.mark) + length : "");
  });
  canvas.addEventListener("pointerup", (event) => {
    const found = drag && !drag.hasMoved && markUnder(event);
    if (found) select(found);
    drag = null;
  });
  canvas.addEventListener("pointercancel", () => (drag = null));
  canvas.addEventListener("pointerleave", (event) => showTip(event, ""));
  canvas.addEventListener("dblclick", (event) => view.zoom(1 / 4, shareAt(event)));
  canvas.addEventListener(
    "wheel",
    (event) => {
      // Until the reader has clicked here, the wheel goes on scrolling the page.
      const isMeant = event.ctrlKey || event.metaKey || document.activeElement === canvas;
      if (!isMeant || event.offsetX < GUTTER) return;
      event.preventDefault();
      if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) view.show(view.start + event.deltaX / lanes.scale, view.length);
      else view.zoom(Math.exp(clamp(event.deltaY, -50, 50) / 150), shareAt(event));
    },
    { passive: false },
  );

  const keys = {
    "+": () => view.zoom(1 / 2),
    "=": () => view.zoom(1 / 2),
    "-": () => view.zoom(2),
    0: () => view.show(0, Infinity),
    ArrowLeft: () => view.show(view.start - view.length / 5, view.length),
    ArrowRight: () => view.show(view.start + view.length / 5, view.length),
    Escape: () => canvas.blur(),
  };
  canvas.addEventListener("keydown", (event) => {
    if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  });
  byId("zoom-in").addEventListener("click", () => {
    const share = selected ? (selected.mark[START] - view.start) / view.length : -1;
    view.zoom(1 / 2, share >= 0 && share <= 1 ? share : 0.5);
  });
  byId("zoom-out").addEventListener("click", keys["-"]);
  byId("zoom-all").addEventListener("click", keys[0]);
  scroller.addEventListener("scroll", () => view.repaint());

  for (const link of document.querySelectorAll("[data-time]")) {
    link.addEventListener("click", () => {
      const { wanted, found } = nearest(link.dataset);
      const length = Math.min(view.length, view.last / 4, 5 * SECOND);
      view.show(wanted - length * 0.7, length);
      if (found) reveal(found);
      byId("timeline").scrollIntoView();
    });
  }

  view.painters.push(paintAxis, () => lanes.paint(scroller.scrollTop, selected));
  view.show(0, Infinity);
  const cause = document.querySelector(".finding.error button[data-time]");
  const { found } = cause ? nearest(cause.dataset) : {};
  if (found) reveal(found);
}

if (data.lanes.length) startTimeline();

// The pictures of a prediction: its step, and its speed-up by the number of ranks.

// The program's bars: its work on rows, the waits that are drawn over that, and the rest.
function predictedProgram(measured, { step, share, marks }) {
  const timeAt = (work) => {
    const later = marks.findIndex(({ worked }) => worked >= work * share);
    if (later <= 0) return marks.at(later).now;
    const from = marks[later - 1], to = marks[later];
    return from.now + ((to.now - from.now) * (work * share - from.worked)) / (to.worked - from.worked);
  };
  const forward = timeAt(measured.loading), backward = timeAt(measured.loading + measured.forward);
  const update = marks.at(-1).now;
  return [
    [0, forward, "loading"], [forward, backward, "forward"], [backward, timeAt(workOf(measured)), "backward"],
    ...marks.flatMap(({ now, waited }, i) => (waited ? [[marks[i - 1].now, now, "waiting"]] : [])),
    [update, update + measured.update, "optimizer"], [update + measured.update, step, "other"],
  ];
}

function drawPredictedStep(measured, prediction) {
  const { step, calls } = prediction;
  const titled = (from, to, color, text = color, details = text) => {
    const made = bar(from / step, to / step, color, text);
    made.title = `${details}: ${timeText(to - from)}`;
    return made;
  };
  const program = predictedProgram(measured, prediction).filter(([from, to]) => to - from > step / 2000);
  let buckets = 0;
  const link = calls.map(({ call, cost, ready, end }, i) => {
    const begin = Math.max(ready, calls[i - 1]?.end ?? 0);
    const name = call.is_bucket ? `bucket ${buckets++}` : call.op;
    return titled(begin, end, "bucket", name, `${name}, ${sizeText(call.bytes)}, ${cost.method}, ${counted(cost.hops, "hop")}`);
  });
  const picture = byId("predicted-step");
  picture.replaceChildren(
    row(["a rank"], [element("div", "lane program", ...program.map((part) => titled(...part)))]),
    row(["its link"], [element("div", "lane program", ...link)]),
    timeAxis(step, picture.clientWidth));
  fitLabels(picture);
}

function drawSpeedUps(gains, ranks, enough) {
  const svg = byId("speed-up");
  svg.replaceChildren();
  const { width, height } = svg.getBoundingClientRect();
  const high = 1.1 * largest(gains), levels = ticks(0, high, 4);
  const margin = { left: widestLabel(svg, levels.map((gain) => `${rounded(gain)}×`)) + 8, right: 8, top: 10, bottom: 22 };
  const x = (count) => margin.left + (Math.log(count) / Math.log(gains.length)) * (width - margin.left - margin.right);
  const y = (gain) => margin.top + (1 - gain / high) * (height - margin.top - margin.bottom);

  for (const gain of levels) {
    shape(svg, "line", { class: "grid", x1: x(1), x2: x(gains.length), y1: y(gain), y2: y(gain) });
    shape(svg, "text", { x: margin.left - 6, y: y(gain) + 4, "text-anchor": "end" }, `${rounded(gain)}×`);
  }
  for (let count = 1; count <= gains.length; count *= width < 520 ? 4 : 2) axisLabel(svg, x(count), height - 4, whole(count));
  shape(svg, "line", { class: "enough", x1: x(enough), x2: x(enough), y1: y(0), y2: y(high) });
  shape(svg, "polyline", { class: "train", points: gains.map((gain, i) => `${x(i + 1)},${y(gain)}`).join(" ") });
  shape(svg, "circle", { cx: x(ranks), cy: y(gains[ranks - 1]), r: 5, style: `fill: ${themed("optimizer")}` });
}

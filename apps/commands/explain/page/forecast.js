// The pictures of a prediction: its step, and its speed-up by the number of ranks.

// The program's bars: its work on rows, stretched by the stalls that are drawn over it, and the rest.
function predictedProgram(measured, { step, share, calls }) {
  const afterWork = (work) => work * share + calls.reduce((sum, { call, stall }) => sum + (call.ready < work ? stall : 0), 0);
  const update = step - measured.other - measured.update;
  const backward = afterWork(measured.loading + measured.forward), done = afterWork(workOf(measured));
  return [
    [0, afterWork(measured.loading), "loading", "loading"],
    [afterWork(measured.loading), backward, "forward", "forward"],
    [backward, done, "backward", "backward"],
    [done, update, "waiting", "waiting"],
    ...calls.filter(({ ready }) => ready < done).map(({ call, ready, stall }) =>
      [ready, ready + stall, call.blocks ? "waiting" : "transferring", ""]),
    [update, update + measured.update, "optimizer", "optimizer"],
    [update + measured.update, step, "other", "other"],
  ];
}

function drawPredictedStep(measured, prediction) {
  const { step, calls } = prediction;
  const titled = (from, to, color, text, details = text || color) => {
    const made = bar(from / step, to / step, color, text);
    made.title = `${details}: ${timeText(to - from)}`;
    return made;
  };
  const program = predictedProgram(measured, prediction).filter(([from, to]) => to - from > step / 2000);
  let buckets = 0;
  const link = calls.map(({ call, cost, begin, end }) => {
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

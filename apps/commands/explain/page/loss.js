function drawLoss(metrics) {
  const svg = byId("loss");
  svg.replaceChildren();
  const { width, height } = svg.getBoundingClientRect();
  const points = [...metrics.loss, ...metrics.test_loss];
  const low = Math.min(0, smallest(points.map((point) => point.low)));
  const high = Math.max(largest(points.map((point) => point.high)), low + Math.abs(low) / 10 + 1e-30);
  const levelText = (value) =>
    (value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e5) ? rounded(value) : value.toExponential(1));
  const margin = { left: widestLabel(svg, ticks(low, high, 5).map(levelText)) + 8, right: 14, top: 10, bottom: 22 };
  const x = (step) => margin.left + (step / metrics.steps) * (width - margin.left - margin.right);
  const y = (value) => margin.top + ((high - value) / (high - low)) * (height - margin.top - margin.bottom);
  const line = (series, key) => series.map((point) => `${x(point.step)},${y(point[key])}`).join(" ");

  for (const value of ticks(low, high, 5)) {
    shape(svg, "line", { class: "grid", x1: x(0), x2: x(metrics.steps), y1: y(value), y2: y(value) });
    shape(svg, "text", { x: margin.left - 6, y: y(value) + 4, "text-anchor": "end" }, levelText(value));
  }
  for (const step of ticks(0, metrics.steps, width / 90, 1)) axisLabel(svg, x(step), height - 4, whole(step));
  const band = `${line(metrics.loss, "high")} ${line([...metrics.loss].reverse(), "low")}`;
  shape(svg, "polygon", { class: "band", points: band });
  for (const [series, name, color] of [[metrics.loss, "train", "computing"], [metrics.test_loss, "test", "loading"]]) {
    shape(svg, "polyline", { class: name, points: line(series, "mean") });
    for (const point of series.length <= 30 ? series : []) {
      shape(svg, "circle", { cx: x(point.step), cy: y(point.mean), r: 3, style: `fill: ${themed(color)}` });
    }
  }

  svg.onpointermove = (event) => {
    const at = event.clientX - svg.getBoundingClientRect().left;
    const near = metrics.loss.reduce((a, b) => (Math.abs(x(b.step) - at) < Math.abs(x(a.step) - at) ? b : a));
    byId("loss-readout").textContent = `Step ${whole(near.step)}: ${near.mean.toPrecision(4)}`;
  };
}

function showLoss(metrics) {
  byId("loss-readout").textContent = "By step, over the global batch.";
  const isThinned = metrics.loss.some((point) => point.low < point.high);
  const legend = [["computing", isThinned ? "training: mean and range of nearby steps" : "training"]];
  if (metrics.test_loss.length) legend.push(["loading", "held-out data"]);
  fillLegend("loss-legend", legend);
  drawLoss(metrics);
  addEventListener("resize", () => drawLoss(metrics));
}

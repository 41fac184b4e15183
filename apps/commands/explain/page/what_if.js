// The "what if" panel: its controls, and what it says of their prediction.

// The values at which each slider stops. The traced one is always among them.
function sliderStops(measured) {
  const { traced } = measured;
  const times = (factors, values) => values.flatMap((value) => factors.map((factor) => Number((factor * value).toPrecision(4))));
  const total = bucketBytes(measured) / KIB / KIB;
  const sizes = Array.from({ length: 30 }, (_, i) => 2 ** (i - 12))
    .filter((size) => size >= total / MOST_PREDICTED_BUCKETS && size < 2 * total);
  return {
    ranks: ascending([1, 2, 3, 4, 5, 6, 7, 9, ...times([1, 1.25, 1.5], [8, 16, 32, 64, 128, 256, 512]), MOST_PREDICTED_RANKS, traced.ranks]),
    gbit: ascending([...times([1, 2.5, 5], [0.01, 0.1, 1, 10]), 100, 200, 400, 800, traced.gbit]),
    latency_us: ascending([0, ...times([1, 2, 5], [1, 10, 100, 1e3, 1e4]), 1e5, traced.latency_us]),
    bucket_mb: [0, ...sizes],
  };
}

const SLIDER_TEXTS = {
  ranks: whole,
  gbit: (gbit) => (gbit < 1 ? `${rounded(gbit * 1e3)} Mbit/s` : `${rounded(gbit)} Gbit/s`),
  latency_us: timeText,
  bucket_mb: (size) => (size ? sizeText(size * KIB * KIB) : "as traced"),
};

function questionOf({ ranks, gbit, latency_us, bucket_mb, algorithm, batch_grows }) {
  return [`ranks=${ranks}`, `gbit=${gbit}`, `latency-us=${latency_us}`, bucket_mb && `bucket-mb=${bucket_mb}`,
    `algorithm=${algorithm}`, batch_grows && "batch=grows"].filter(Boolean).join(",");
}

function verdictOf(gains, enough) {
  const best = largest(gains);
  if (enough === 1) return "More ranks do not pay here: no number of them is much faster than one.";
  if (enough > 0.75 * gains.length) return `More ranks keep paying up to about ${whole(gains.length)}, the most that is predicted.`;
  return `More ranks stop paying at ${whole(enough)}: they reach ${rounded(gains[enough - 1])}×, ` +
    `and the best number, ${whole(gains.indexOf(best) + 1)}, only ${rounded(best)}×.`;
}

function showPrediction(measured, scenario) {
  const prediction = predict(measured, scenario);
  const gains = speedUps(measured, scenario), enough = enoughRanks(gains);
  const said = byId("predicted");
  said.textContent = `Predicted: ${timeText(prediction.step)} a step on ${counted(scenario.ranks, "rank")}, ` +
    `${rounded(gains[scenario.ranks - 1])}× the rows per second of one. ` +
    `Communication takes ${whole(100 * Math.max(0, 1 - prediction.computing / prediction.step))}% of the step.`;
  Object.assign(said.dataset, { stepMs: prediction.step / 1e3, speedUp: gains[scenario.ranks - 1], enoughRanks: enough });
  byId("enough").textContent = verdictOf(gains, enough);
  byId("question").textContent = `lockstep explain DIR --what-if ${questionOf(scenario)}`;
  drawPredictedStep(measured, prediction);
  drawSpeedUps(gains, scenario.ranks, enough);
}

function measuredText(measured) {
  const { traced, rows } = measured;
  const perRow = rows ? `, ${timeText(workOf(measured) / mostRows(measured, traced.ranks))} a row` : "";
  return `Measured: ${timeText(measured.step)} a step on ${counted(traced.ranks, "rank")}, ` +
    `${SLIDER_TEXTS.gbit(traced.gbit)}, a latency of ${timeText(traced.latency_us)}${perRow}. ` +
    `For those settings the model gives ${timeText(predict(measured, traced).step)}.`;
}

function showWhatIf({ measured, algorithms, assumptions, refusal }) {
  byId("what-if").hidden = !measured;
  byId("measured").textContent = measured ? measuredText(measured) : `There is none for this run: ${refusal}.`;
  if (!measured) return;
  byId("assumptions").replaceChildren(...assumptions.map((text) => element("li", "", text)));
  byId("if-algorithm").replaceChildren(...algorithms.map((name) => element("option", "", name)));
  fillLegend("predicted-legend", [...PHASE_COLORS.map((name) => [name, name]), ["bucket", "a collective under way"]]);
  fillLegend("speed-up-legend", [["computing", "speed-up, by ranks"], ["optimizer", "chosen"], ["loading", "more stop paying"]]);

  const sliders = Object.entries(sliderStops(measured)).map(([key, stops]) => ({ key, stops, input: byId(`if-${key}`) }));
  const update = () => {
    const scenario = { algorithm: byId("if-algorithm").value, batch_grows: byId("if-batch").value === "grows" };
    for (const { key, stops, input } of sliders) {
      scenario[key] = stops[input.value];
      input.ariaValueText = input.nextElementSibling.textContent = SLIDER_TEXTS[key](scenario[key]);
    }
    showPrediction(measured, scenario);
  };
  const reset = () => {
    for (const { key, stops, input } of sliders) {
      Object.assign(input, { max: stops.length - 1, value: stops.indexOf(measured.traced[key]), disabled: stops.length === 1 });
    }
    byId("if-algorithm").value = measured.traced.algorithm;
    byId("if-batch").value = "same";
    update();
  };
  byId("what-if").oninput = update;
  byId("if-reset").onclick = reset;
  addEventListener("resize", update);
  reset();
}

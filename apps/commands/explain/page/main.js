function factsOf({ metrics, trace }) {
  const facts = [counted(metrics ? metrics.steps : trace.steps, "step")];
  if (!trace) return facts;
  const hosts = new Set(trace.ranks.map((rank) => rank.host)).size;
  facts.push(`${counted(trace.ranks.length, "rank")} on ${counted(hosts, "host")}`,
    trace.ranks[0].device === "cpu" ? "CPU" : "GPU", `back end ${trace.backend}`);
  if (trace.steps) facts.push(`${timeText(stepSeconds(trace.ranks[0]) * 1e6)} a step`);
  return facts;
}

function showExcerpts(trace) {
  const select = byId("excerpt");
  const excerpt = () => trace.excerpts[select.selectedIndex];
  select.replaceChildren(...trace.excerpts.map(({ label }) => element("option", "", label)));
  select.onchange = () => {
    showTimeline(trace, excerpt());
    if (trace.ranks.length > 1) showReduction(trace, excerpt());
  };
  addEventListener("resize", () => showTimeline(trace, excerpt()));
  connectPlayer();
  select.onchange();
}

function showRun(run) {
  const { metrics, trace } = run;
  const items = (texts) => texts.map((text) => element("li", "", text));
  document.title = `${run.name}: Lockstep report`;
  byId("name").textContent = run.name;
  byId("facts").replaceChildren(...items(factsOf(run)));
  byId("findings").replaceChildren(...items(run.findings));

  // All sections take their places before any measures its width.
  const shown = {
    failure: trace?.failure, loss: metrics?.loss.length, timeline: trace?.excerpts.length,
    reduction: trace?.excerpts.length && trace.ranks.length > 1, times: trace, ranks: trace,
    changes: run.changes.length, prediction: trace,
  };
  for (const [name, wanted] of Object.entries(shown)) byId(`${name}-section`).hidden = !wanted;
  if (trace) {
    byId("failure").textContent = trace.failure;
    showTimes(trace);
    showRanks(trace);
    showWhatIf(run.what_if);
    addEventListener("resize", () => fitLabels(byId("times")));
  }
  if (shown.changes) showChanges(run.changes);
  if (shown.timeline) showExcerpts(trace);
  if (shown.loss) showLoss(metrics);
}

showRun(JSON.parse(byId("data").textContent));

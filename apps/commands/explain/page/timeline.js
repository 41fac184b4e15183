const PHASE_COLORS = ["loading", "forward", "backward", "optimizer", "waiting"];

function sliceColor(slice) {
  if (slice.category === "bucket" || slice.category === "collective") return "bucket";
  if (slice.category === "receive") return "receive";
  if (slice.category === "send" || slice.name === "moving data") return "transferring";
  return PHASE_COLORS.includes(slice.name) ? slice.name : "other";
}

function sliceText(slice, start) {
  const size = slice.bytes ? `, ${sizeText(slice.bytes)}` : "";
  const added = slice.additions ? `, ${counted(slice.additions, "addition")}` : "";
  return `Rank ${slice.rank}: ${slice.name}${size}${added}. ` +
    `It began at ${timeText(slice.begin - start)} and took ${timeText(slice.duration)}.`;
}

// Slices come in order of beginning, so what is nested is drawn on top.
function timelineLane(className, slices, start, span) {
  const lane = element("div", `lane ${className}`);
  let coveredTo = -1;
  for (const slice of slices) {
    const from = (slice.begin - start) / span, to = from + slice.duration / span;
    if (className === "transfers" && to < coveredTo + 1e-3) continue;  // It would not show.
    coveredTo = to;
    const made = bar(from, to, sliceColor(slice), className === "transfers" ? "" : slice.name);
    made.onpointerenter = made.onclick = () => (byId("timeline-readout").textContent = sliceText(slice, start));
    lane.append(made);
  }
  return lane;
}

function timelineNote(trace, excerpt) {
  const notes = [];
  const error = largest(trace.ranks.map((rank) => rank.clock_error_ns));
  if (error > 0) notes.push(`The machines' clocks agree to within ${timeText(error / 1e3)}.`);
  if (trace.ranks.length > MOST_DRAWN_RANKS) notes.push("Only the first ranks and the slowest are drawn.");
  if (trace.ranks[0].device !== "cpu") notes.push("These are the host's times: the GPU does the work later.");
  if (!excerpt.is_whole) notes.push("There was room for only some of these events.");
  return notes.join(" ");
}

function showTimeline(trace, excerpt) {
  const slices = [...excerpt.slices].sort((a, b) => a.begin - b.begin || b.duration - a.duration);
  const start = slices[0].begin;
  const span = largest(slices.map((slice) => slice.begin + slice.duration)) - start || 1;
  const has = (category) => slices.some((slice) => slice.category === category);
  const lanes = [["program", ["phase", "call"]]];
  const legend = PHASE_COLORS.map((name) => [name, name === "waiting" ? "waiting for a collective" : name]);
  if (has("collective")) {
    lanes.push(["buckets", [has("bucket") ? "bucket" : "collective"]]);
    legend.push(["bucket", has("bucket") ? "bucket, from ready to reduced" : "collective"]);
  }
  if (has("send") && !trace.backend_hides_transfers) {
    lanes.push(["transfers", ["send"]], ["transfers", ["receive"]]);
    legend.push(["transferring", "sending or moving data"], ["receive", "receiving"]);
  }

  const rows = drawnRanks(trace).map((rank) => row([`rank ${rank}`], lanes.map(([className, categories]) =>
    timelineLane(className, slices.filter((s) => s.rank === rank && categories.includes(s.category)), start, span))));
  byId("timeline").replaceChildren(...rows, timeAxis(span, byId("timeline").clientWidth));
  fitLabels(byId("timeline"));
  fillLegend("timeline-legend", legend);
  byId("timeline-note").textContent = timelineNote(trace, excerpt);
}

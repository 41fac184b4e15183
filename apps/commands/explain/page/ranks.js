const TIME_PARTS = ["loading", "computing", "transferring", "waiting", "other"];
const stepSeconds = (rank) => TIME_PARTS.reduce((sum, part) => sum + rank[part], 0);

function showTimes(trace) {
  const longest = largest(trace.ranks.map(stepSeconds)) || 1;
  byId("times").replaceChildren(...drawnRanks(trace).map((rank) => {
    let end = 0;
    const bars = TIME_PARTS.filter((part) => trace.ranks[rank][part] > 0).map((part) => {
      const seconds = trace.ranks[rank][part];
      const made = bar(end / longest, (end += seconds) / longest, part, timeText(seconds * 1e6));
      made.title = `${part}: ${timeText(seconds * 1e6)}`;
      return made;
    });
    return row([`rank ${rank}`], [element("div", "lane program", ...bars)]);
  }));
  fitLabels(byId("times"));
  fillLegend("times-legend", TIME_PARTS.map((part) => [part, part]));
  byId("times-note").textContent = trace.steps
    ? `The mean of ${counted(trace.steps, "step")}, without evaluating and saving.`
    : "Over the whole run, in which no optimizer took a step.";
}

const tableRow = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));

function showChanges(changes) {
  byId("changes").replaceChildren(
    tableRow("th", ["After step", "Rank", "What happened", "Cost", "Ranks then", "Time", "Host", "Process"]),
    ...changes.map((change) => tableRow("td", [
      whole(change.step), change.rank, change.reason || change.event, timeText(change.seconds * 1e6),
      change.ranks, new Date(change.time * 1e3).toLocaleString(), change.host, change.pid])));
}

function showRanks(trace) {
  const moved = (rank, text) => (!rank.traced ? "no trace" : trace.backend_hides_transfers ? "hidden" : text);
  const contexts = (rank) => {
    if (!rank.traced) return "no trace";
    return rank.contexts.length ? `GPU ${rank.contexts.join(", ")} (${sizeText(rank.context_bytes)})` : "none";
  };
  byId("ranks").replaceChildren(
    tableRow("th", ["Rank", "Sent", "Additions", "Device", "GPU contexts", "Host", "Process"]),
    ...trace.ranks.map((rank, number) => tableRow("td", [
      number, moved(rank, sizeText(rank.bytes_sent)), moved(rank, whole(rank.additions)),
      rank.device, contexts(rank), rank.host, rank.pid])));
  byId("ranks-note").textContent = trace.backend_hides_transfers
    ? `${trace.backend.toUpperCase()} does not tell what it sends and adds.`
    : `Bytes sent and numbers added in collectives, ${trace.steps ? "per step" : "in all"}.`;
}

const METHODS = new Map([
  ["ring", "In a ring, each rank passes a chunk to the next, which adds its own numbers. Finished chunks then go round again."],
  ["halving-doubling", "Pairs of ranks swap halves and add, then quarters, and so on. Finished pieces then travel back the same way."],
  ["direct", "Every rank sends all its numbers to every other, and each does the same additions in the same order."],
  ["bcube", "The ranks stand in a grid. Along each side in turn, a group shares out the pieces and each member adds up one. Finished pieces then travel back the same way."],
]);
const PLAY_MS = 600;
const player = { film: null, frame: 0, timer: null };

function moveText(film, move) {
  const first = move.chunks[0], last = move.chunks.at(-1);
  const bytes = sizeText(film.chunks[last].end - film.chunks[first].begin);
  const piece = `${first === last ? `chunk ${first}` : `chunks ${first} to ${last}`} (${bytes})`;
  const outcome = { add: "adds it to its own", copy: "copies it", keep: "keeps it aside for now" }[move.action];
  const deed = move.action === "sum"
    ? `rank ${move.rank} adds up its copies of ${piece}.`
    : `rank ${move.peer} sends ${piece} to rank ${move.rank}, which ${outcome}.`;
  const held = move.results[0];
  const state = held.length === film.worldSize ? "the finished sum" : `the sum of ranks ${held.join(" + ")}`;
  const result = move.action === "keep" ? "" : ` There it is now ${state}.`;
  return `Round ${film.rounds.indexOf(move.round) + 1} of ${film.rounds.length}: ${deed}${result}`;
}

function captionText(film, frame, held) {
  if (frame === 0) return "At the start each rank holds only its own numbers, in its own colour.";
  const text = moveText(film, film.moves[frame - 1]);
  if (frame < film.moves.length) return text;
  const isDone = held.flat().every((ranks) => ranks.length === film.worldSize);
  return `${text} ${isDone ? "Done: every rank holds the whole sum." : "The trace lacks the rest."}`;
}

// Between two cells of one column.
function drawArrow(source, target) {
  const origin = byId("arrows").getBoundingClientRect();
  const [from, to] = [source, target].map((cell) => cell.getBoundingClientRect());
  const x = from.left + from.width / 2 - origin.left;
  const tail = from.top + from.height / 2 - origin.top, tip = to.top + to.height / 2 - origin.top;
  const neck = tip + (tip > tail ? -12 : 12);
  shape(byId("arrows"), "path", { d: `M${x - 2.5} ${tail}V${neck}h-6L${x} ${tip}L${x + 8.5} ${neck}h-6V${tail}z` });
}

function chunkCell(holders, worldSize) {
  const stripes = Array.from({ length: worldSize }, (_, rank) =>
    painted(element("i"), holders.includes(rank) ? rankColor(rank) : "none"));
  const cell = element("div", "chunk", ...stripes);
  cell.title = holders.join(" + ");
  return cell;
}

function showFrame(wanted) {
  const { film } = player;
  const frame = (player.frame = Math.max(0, Math.min(wanted, film.moves.length)));
  const held = heldAfter(film, frame);
  const cells = held.map((own) => own.map((holders) => chunkCell(holders, film.worldSize)));
  const numberEvery = Math.ceil((22 * film.chunks.length) / Math.max(byId("cells").clientWidth - 80, 22));
  byId("arrows").replaceChildren();
  byId("cells").replaceChildren(
    row(["chunk"], film.chunks.map((_, i) => element("span", "", i % numberEvery ? "" : i)), "head"),
    ...cells.map((own, rank) => row([swatch(rankColor(rank)), `rank ${rank}`], own)));

  const move = film.moves[frame - 1];
  for (const chunk of move ? move.chunks : []) {
    cells[move.rank][chunk].classList.add("target");
    if (move.action === "sum") continue;
    cells[move.peer][chunk].classList.add("source");
    drawArrow(cells[move.peer][chunk], cells[move.rank][chunk]);
  }
  byId("caption").textContent = captionText(film, frame, held);
  byId("frame").value = frame;
  byId("back").disabled = frame === 0;
  byId("next").disabled = byId("next-round").disabled = frame === film.moves.length;
}

function endOfNextRound() {
  const { film, frame } = player;
  const later = film.moves.findIndex((move, i) => i > frame && move.round !== film.moves[frame].round);
  return later < 0 ? film.moves.length : later;
}

function setPlaying(playing) {
  clearInterval(player.timer);
  byId("play").textContent = playing ? "Pause" : "Play";
  player.timer = !playing ? null : setInterval(() => {
    showFrame(player.frame + 1);
    if (player.frame === player.film.moves.length) setPlaying(false);
  }, PLAY_MS);
}

function connectPlayer() {
  const goTo = (frame) => () => {
    setPlaying(false);
    showFrame(frame());
  };
  byId("back").onclick = goTo(() => player.frame - 1);
  byId("next").onclick = goTo(() => player.frame + 1);
  byId("next-round").onclick = goTo(endOfNextRound);
  byId("frame").oninput = goTo(() => Number(byId("frame").value));
  byId("play").onclick = () => {
    if (player.frame === player.film.moves.length) showFrame(0);
    setPlaying(player.timer === null);
  };
  addEventListener("resize", () => player.film && showFrame(player.frame));
}

// Shows the sizes alone, and says why.
function showBuckets(reductions, reason) {
  const longest = largest(reductions.map((reduction) => reduction.bytes)) || 1;
  byId("reduction-intro").textContent = reason;
  byId("buckets").replaceChildren(...reductions.map(({ label, bytes, duration }) => row([label], [
    element("div", "lane program", bar(0, bytes / longest, "bucket")),
    element("p", "hint", `${sizeText(bytes)} in ${timeText(duration)}`)])));
}

function showCollective(trace, excerpt, { sequence, method }) {
  const transfers = excerpt.slices.filter((slice) => slice.sequence === sequence && slice.bytes > 0 &&
    (slice.category === "combine" || (slice.category === "receive" && slice.peer >= 0)));
  const film = (player.film = replay(transfers, trace.ranks.length));
  const notes = [METHODS.get(method), "A stripe in a chunk stands for one rank's numbers."];
  if (film.chunksInAll > MOST_CHUNKS) notes.push(`These are the first ${MOST_CHUNKS} of ${film.chunksInAll} chunks.`);
  if (excerpt.slices.some((slice) => slice.name === "exchange")) {
    notes.push("Messages from rank to rank are only in the timeline. In exact mode they carry the gradients, " +
      "and this all-reduce only the ranks' checks.");
  }
  byId("reduction-intro").textContent = notes.join(" ");
  byId("frame").max = film.moves.length;
  setPlaying(false);
  showFrame(0);
}

function whyNoPlayer(trace, reductions) {
  if (!reductions.length) return "No all-reduce finished in this part of the run.";
  if (trace.backend_hides_transfers) {
    return `${trace.backend.toUpperCase()} is handed these buckets, and it hides the rest: how it cuts ` +
      "them, and which rank sends and adds what. Run with --backend tcp to see every transfer.";
  }
  if (trace.ranks.length > MOST_DRAWN_RANKS) return `Chunks are drawn for up to ${MOST_DRAWN_RANKS} ranks.`;
  return "";
}

function showReduction(trace, excerpt) {
  const onRankZero = (category) => excerpt.slices.filter((slice) => slice.rank === 0 && slice.category === category);
  const buckets = onRankZero("bucket");
  const reductions = onRankZero("collective").filter((slice) => slice.name === "all_reduce").map((slice) => {
    const own = buckets.findIndex((bucket) => bucket.bytes === slice.bytes && bucket.begin <= slice.begin);
    return { ...slice, label: own < 0 ? `call ${slice.sequence}` : buckets.splice(own, 1)[0].name };
  });
  const reason = whyNoPlayer(trace, reductions);
  const select = byId("collective");
  byId("player").hidden = select.hidden = reason !== "";
  byId("buckets").replaceChildren();
  if (reason) {
    setPlaying(false);
    return showBuckets(reductions, reason);
  }
  select.replaceChildren(...reductions.map(({ label, bytes, method }) =>
    element("option", "", `${label}: ${sizeText(bytes)}, ${method}`)));
  select.onchange = () => showCollective(trace, excerpt, reductions[select.selectedIndex]);
  select.onchange();
}

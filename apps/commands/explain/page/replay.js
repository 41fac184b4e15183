// Works out from the recorded transfers alone whose numbers each rank's chunks hold, move by move.
const MOST_CHUNKS = 32;

// The tensor is cut wherever some transfer begins or ends.
function cutIntoChunks(transfers) {
  const cuts = ascending(transfers.flatMap((transfer) => [transfer.offset, transfer.offset + transfer.bytes]));
  return cuts.slice(1).map((end, i) => ({ begin: cuts[i], end }));
}

const union = (a, b) => ascending([...a, ...b]);

// One round's moves, as {round, rank, peer, chunks, action}. A rank may sum the same chunk in pieces.
function movesOfRound(transfers, chunks, round) {
  const moves = new Map();
  const summedLater = new Set(
    transfers.filter((t) => t.category === "combine" && t.round >= round).map((t) => `${t.rank} ${t.offset}`));
  for (const { category, rank, peer, offset, bytes, additions } of transfers.filter((t) => t.round === round)) {
    const covered = [...chunks.keys()].filter((i) => chunks[i].begin >= offset && chunks[i].end <= offset + bytes);
    const received = additions ? "add" : summedLater.has(`${rank} ${offset}`) ? "keep" : "copy";
    const action = category === "combine" ? "sum" : received;
    if (covered.length) moves.set(`${rank} ${peer} ${offset}`, { round, rank, peer, chunks: covered, action });
  }
  const isSum = (move) => move.action === "sum";
  return [...moves.values()].sort(
    (a, b) => a.chunks[0] - b.chunks[0] || a.rank - b.rank || isSum(a) - isSum(b) || a.peer - b.peer);
}

// Each move gets `results`: for each of its chunks, the ranks whose numbers it holds afterwards.
function replay(transfers, worldSize) {
  const allChunks = cutIntoChunks(transfers);
  const chunks = allChunks.slice(0, MOST_CHUNKS);
  const held = startingChunks(worldSize, chunks), kept = startingChunks(worldSize, chunks);
  const rounds = ascending(transfers.map((transfer) => transfer.round));
  const moves = rounds.flatMap((round) => {
    const sent = held.map((own) => [...own]);  // A round's messages all leave before any arrives.
    return movesOfRound(transfers, chunks, round).map((move) => {
      const results = move.chunks.map((i) => {
        const arrived = move.action === "sum" ? kept[move.rank][i] : sent[move.peer][i];
        if (move.action === "keep") kept[move.rank][i] = union(kept[move.rank][i], arrived);
        else held[move.rank][i] = move.action === "copy" ? arrived : union(held[move.rank][i], arrived);
        return held[move.rank][i];
      });
      return { ...move, results };
    });
  });
  return { worldSize, chunks, chunksInAll: allChunks.length, rounds, moves };
}

function startingChunks(worldSize, chunks) {
  return Array.from({ length: worldSize }, (_, rank) => chunks.map(() => [rank]));
}

// By rank and chunk, after the first `count` moves.
function heldAfter(film, count) {
  const held = startingChunks(film.worldSize, film.chunks);
  for (const move of film.moves.slice(0, count)) {
    move.chunks.forEach((chunk, i) => (held[move.rank][chunk] = move.results[i]));
  }
  return held;
}

// The cost model, as in prediction.cpp, which explains it. Times are in microseconds.
const MOST_PREDICTED_RANKS = 1024, MOST_PREDICTED_BUCKETS = 1024, KIB = 1024;

function countPrimeFactors(number) {
  let count = 0;
  for (let factor = 2; factor * factor <= number; ++factor) {
    for (; number % factor === 0; number /= factor) ++count;
  }
  return count + (number > 1 ? 1 : 0);
}

function automaticChoice(bytes, ranks) {
  if (ranks === 2) return bytes <= 128 * KIB ? "direct" : "ring";
  if (ranks <= 8 && bytes * (ranks - 1) <= 32 * KIB) return "direct";
  return bytes / ranks < 64 * KIB ? "halving-doubling" : "ring";
}

function allReduceCost(bytes, ranks, method) {
  const pieces = (size) => Math.max(1, Math.ceil(bytes / size));
  const twiceRound = (among) => (2 * bytes * (among - 1)) / among;
  if (method === "direct") return { method, hops: ranks === 2 ? 1 : pieces(64 * KIB), sent: bytes * (ranks - 1) };
  if (method === "bcube") return { method, hops: 2 * countPrimeFactors(ranks), sent: twiceRound(ranks) };
  if (method === "ring") return { method, hops: 2 * (ranks - 1) * pieces(512 * KIB * ranks), sent: twiceRound(ranks) };
  const levels = 31 - Math.clz32(ranks), handOvers = 2 ** levels < ranks ? 2 : 0;
  return { method, hops: 2 * levels + handOvers, sent: twiceRound(2 ** levels) + handOvers * bytes };
}

function costOf({ op, bytes }, { ranks, algorithm }) {
  if (op === "all_reduce") return allReduceCost(bytes, ranks, algorithm === "auto" ? automaticChoice(bytes, ranks) : algorithm);
  const othersPart = (bytes * (ranks - 1)) / ranks;
  if (op === "exchange") return { method: "direct", hops: 1, sent: othersPart };
  if (op === "all_gather" || op === "reduce_scatter") return { method: "ring", hops: ranks - 1, sent: othersPart };
  const levels = 32 - Math.clz32(ranks - 1);
  return { method: op === "barrier" ? "dissemination" : "tree", hops: levels, sent: levels * bytes };
}

const workOf = (measured) => measured.loading + measured.forward + measured.backward;
const bucketBytes = (measured) => measured.calls.reduce((sum, call) => sum + (call.is_bucket ? call.bytes : 0), 0);
const mostRows = ({ rows, granule }, ranks) => Math.min(rows, Math.ceil(Math.ceil(rows / granule) / ranks) * granule);

function shareOfWork(measured, { ranks, batch_grows }) {
  if (batch_grows) return 1;
  if (measured.rows === 0) return measured.traced.ranks / ranks;
  return mostRows(measured, ranks) / mostRows(measured, measured.traced.ranks);
}

function withBucketsOf(measured, size) {
  const total = bucketBytes(measured), calls = [];
  let cut = 0, filled = 0, filledAt = measured.last_pass;
  for (const call of measured.calls) {
    if (!call.is_bucket) {
      calls.push(call);
      continue;
    }
    while (cut < total && Math.min(cut + size, total) <= filled + call.bytes) {
      const bytes = Math.min(size, total - cut);
      cut += bytes;
      const ready = filledAt + ((call.ready - filledAt) * (cut - filled)) / call.bytes;
      calls.push({ op: call.op, bytes, ready, is_bucket: true, blocks: false });
    }
    filled += call.bytes;
    filledAt = call.ready;
  }
  return calls;
}

class StepSimulation {
  now = 0;
  calls = [];
  marks = [{ worked: 0, now: 0 }];  // For the picture.
  worked = 0;
  next = 0;
  left = 1;

  constructor(measured, scenario, share) {
    Object.assign(this, { scenario, copyPerByte: measured.copy_per_byte, pollGap: measured.poll_gap * share });
  }

  begin(call) {
    const cost = costOf(call, this.scenario), { latency_us, gbit } = this.scenario;
    const onLink = cost.hops * latency_us + cost.sent / (gbit * 125);
    this.calls.push({ call, cost, onLink, copying: cost.sent * this.copyPerByte, ready: this.now, end: 0 });
  }

  workUntil(work) {
    let toDo = Math.max(0, work - this.worked);
    this.worked += toDo;
    while (this.next < this.calls.length) {
      const { cost, onLink, copying } = this.calls[this.next];
      const needed = Math.max(onLink - copying, cost.hops * this.pollGap);
      if (this.left * needed > toDo) {
        this.left -= toDo / needed;
        this.now += (toDo / needed) * copying;
        break;
      }
      toDo -= this.left * needed;
      this.finishCall(needed + copying);
    }
    this.now += toDo;
    this.marks.push({ worked: this.worked, now: this.now });
  }

  wait() {
    while (this.next < this.calls.length) this.finishCall(Math.max(this.calls[this.next].onLink, this.calls[this.next].copying));
    this.marks.push({ worked: this.worked, now: this.now, waited: true });
  }

  finishCall(wholeTime) {
    this.now += this.left * wholeTime;
    this.left = 1;
    this.calls[this.next++].end = this.now;
  }
}

function predict(measured, scenario) {
  const share = shareOfWork(measured, scenario), work = workOf(measured) * share;
  const bucket = Math.ceil(scenario.bucket_mb * KIB * KIB);
  const step = new StepSimulation(measured, scenario, share);
  for (const call of scenario.ranks === 1 ? [] : bucket > 0 ? withBucketsOf(measured, bucket) : measured.calls) {
    step.workUntil(call.ready * share);
    step.begin(call);
    if (call.blocks) step.wait();
  }
  step.workUntil(work);
  step.wait();
  const fixed = measured.update + measured.other;
  return { step: step.now + fixed, computing: work + fixed, share, calls: step.calls, marks: step.marks };
}

function speedUps(measured, scenario) {
  const stepAt = (ranks) => predict(measured, { ...scenario, ranks }).step;
  const alone = stepAt(1);
  return Array.from({ length: MOST_PREDICTED_RANKS }, (_, i) => (alone / stepAt(i + 1)) * (scenario.batch_grows ? i + 1 : 1));
}

function enoughRanks(gains) {
  const best = largest(gains);
  return gains.findIndex((gain) => gain >= 0.9 * best) + 1;
}

"""One --elastic run goes through kills, freezes, notices and joins, and is never restarted. The
faults always leave it a majority, so it must finish, and drop only the ranks that were hit."""

import dataclasses
import json
import re
import time

from trial import CHECKPOINT, METRICS, read

EVENTS = ["kill"] * 4 + ["join"] * 4 + ["freeze"] * 3 + ["pause", "notice"]
EVENTS += ["kill two", "kill in a save", "join and kill", "kill a joiner"]
MOST_RANKS = 5
PAUSE_SECONDS = 0.3
WAKING_SECONDS = 30


@dataclasses.dataclass
class Event:
    what: str
    progress: float  # It comes once this part of the metrics is written.
    victim: float  # From 0 to 1, through the ranks from the oldest.
    delay: float  # From 0 to 1.


def plan_events(rng):
    count = rng.randint(2, 7)
    moments = sorted(0.8 * rng.random() for _ in range(count))
    # Rank 0 has the most to lose, so it is hit most.
    events = [Event(rng.choice(EVENTS), at, rng.random() ** 2, rng.random()) for at in moments]
    if rng.random() < 0.3:
        events.append(Event(rng.choice(["kill", "kill", "freeze"]), 1, rng.random(), rng.random()))
    return events


class ElasticJob:
    def __init__(self, trial, job, train):
        self.trial, self.job, self.train = trial, job, train
        self.first = []  # The ranks that it starts with.
        self.joiners = {}  # Their logs.
        self.hit, self.frozen = set(), set()

    def metrics_size(self):
        try:
            return (self.trial.out / METRICS).stat().st_size
        except FileNotFoundError:
            return 0

    def holders(self):
        """The healthy processes that are known to have the job's state, oldest first."""
        joined = [pid for pid, log in self.joiners.items() if b"Joined after step" in read(log)]
        return [pid for pid in self.first + joined if pid not in self.hit]

    def are_running(self):
        return any(map(self.job.owns, self.holders()))

    def changes(self, event):
        lines = read(self.trial.out / "ranks.jsonl").splitlines()
        return {line["pid"]: line for line in map(json.loads, lines) if line["event"] == event}

    def strike(self, event, name, spared=1):
        """Returns the victim, unless fewer than `spared` holders would be left."""
        holders = self.holders()
        if len(holders) <= spared:
            return None
        pid = holders[int(event.victim * len(holders))]
        return pid if self.signal(pid, name) else None

    def signal(self, pid, name):
        self.hit.add(pid)
        self.job.remark(name, pid)
        if not self.job.send(pid, name):
            return False
        self.trial.faults.append(name)
        return True

    def await_departure(self, pids):
        over = lambda: set(pids) <= set(self.changes("left")) or not self.are_running()
        self.job.wait_until(over, pause=0.005)

    def join(self):
        """Any member's address serves, but only those of rank 0 are printed."""
        self.await_departure(self.hit & set(self.first + list(self.changes("joined"))))
        logs = [self.job.log, *self.joiners.values()]
        holders = self.holders()
        if len(holders) >= MOST_RANKS or not self.are_running():
            return None
        text = read(self.joiners.get(holders[0], logs[0])).decode(errors="replace")
        addresses = re.findall(r"--join (tcp://\S+:\d+)\n", re.sub(r"(?m)^# .*\n", "", text))
        if not addresses:
            return None
        log = self.trial.folder / f"joiner{len(self.joiners)}.log"
        pid = self.job.start([*self.train, "--join", addresses[-1]], log=log).pid
        self.joiners[pid] = log
        self.trial.faults.append("join started")
        return pid

    def freeze(self, event):
        # With nobody else in doubt, two of three are a majority.
        self.await_departure(self.hit & set(self.first + list(self.changes("joined"))))
        pid = self.strike(event, "STOP", spared=2)
        if pid is None:
            return
        self.frozen.add(pid)
        self.await_departure([pid])
        if event.delay < 0.6:
            self.job.remark("CONT", pid)
            self.job.send(pid, "CONT")
            self.frozen.remove(pid)

    def pause(self, event):
        holders = self.holders()
        pid = holders[int(event.victim * len(holders))]
        if self.job.send(pid, "STOP"):
            time.sleep(PAUSE_SECONDS)
            self.job.send(pid, "CONT")
            self.trial.faults.append("PAUSE")

    def play(self, event):
        job, what = self.job, event.what
        size = event.progress * (self.trial.load.reference / METRICS).stat().st_size
        job.wait_until(lambda: self.metrics_size() >= size or not self.are_running(), pause=0.003)
        time.sleep((0.003 if event.progress == 1 else 0.02) * event.delay)
        if what == "kill in a save":
            job.wait_until(lambda: self.trial.is_being_written(CHECKPOINT), 0.3, pause=0.0005)
        if what in ("kill", "kill in a save", "kill two"):
            self.strike(event, "KILL")
        if what == "kill two":  # The second dies while the ranks regroup.
            time.sleep(0.005 * event.delay)
            self.strike(event, "KILL")
        if what == "notice":
            self.strike(event, "TERM")
        if what == "freeze":
            self.freeze(event)
        if what == "pause":
            self.pause(event)
        if "join" in what and (joiner := self.join()):
            if what != "join":
                time.sleep(0.1 * event.delay)
            if what == "join and kill":
                self.strike(event, "KILL")
            if what == "kill a joiner" and self.holders() != [joiner]:
                self.signal(joiner, "KILL")

    def problems(self):
        job = self.job
        if problem := job.wait_for_end(self.frozen):
            yield problem, ""
            return
        healthy = self.holders()
        codes = {top.pid: top.returncode for top in job.tops}
        if not job.by_hand and set(self.first) & set(healthy):
            healthy.append(job.tops[0].pid)
        for pid in healthy:
            if codes.get(pid, 0) != 0:
                yield "a survivor failed", f"pid {pid} exited with {codes[pid]}"
        for pid in set(self.joiners) - self.hit:
            if codes[pid] not in (0, 1):  # It may have come too late.
                yield "a joiner failed", f"pid {pid} exited with {codes[pid]}"
        for pid, line in self.changes("left").items():
            if pid not in self.hit:
                yield "a healthy rank was dropped", json.dumps(line)
        self.trial.faults += ["join completed"] * len(self.changes("joined"))

        # A rank that wakes after the end must stop, and leave the files alone.
        job.deadline = time.monotonic() + WAKING_SECONDS
        for pid in self.frozen:
            job.send(pid, "CONT")
        if job.wait_for_end():
            yield "a woken rank hangs", ""


def run(trial):
    rng = trial.rng
    launcher, ranks = rng.choice(["hand", "hand", "nproc", "run"]), rng.choice([2, 3, 3, 4])
    train = trial.load.command(trial.lockstep, trial.out)
    train += ["--elastic", "--backend", rng.choice(["shm", "tcp"]), "--threads", "1"]
    train += ["--timeout", str(trial.timeout)]
    train += ["--checkpoint-every", str(rng.choice([0, trial.load.steps // 7]))]
    events = plan_events(rng)
    with trial.new_job("job", rng.choice(["caller", "thread"])) as job:
        job.remark(events)
        job.start_ranks(launcher, ranks, train, ["--elastic"])
        elastic = ElasticJob(trial, job, train)
        job.wait_until(lambda: len(job.rank_pids()) == ranks)
        elastic.first = [pid for _, pid in sorted(job.rank_pids().items())]
        job.wait_until(elastic.metrics_size, pause=0.003)  # A job is elastic once it trains.
        for event in events:
            if elastic.are_running():
                elastic.play(event)
        for what, detail in elastic.problems():
            trial.note(what, f"{launcher} x{ranks}: {detail}")

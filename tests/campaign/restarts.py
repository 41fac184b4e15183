"""A run is broken one to three times, each leg at another world size, back end, thread count and
launcher, and then resumed to its end. Each leg must end in time, blame the right rank and keep its
checkpoint."""

import dataclasses
import re
import shutil
import time

from trial import CHECKPOINT, MODEL, checkpoint_step

MOMENTS = ["start-up", "rendezvous", "training", "training", "training", "saving", "last", "exit"]
ORDERLY = {"TERM", "INT", "USR1", "HUP"}
PAUSE_SECONDS = 0.3
ACCUSATIONS = [
    r"rank (\d+) failed first",
    r"the fault lies with ranks? ([\d, -]+)",
    r"rank (\d+) \(pid \d+ on \S+\) (?:died|gave|has end)",
    r"ranks? ([\d, -]+?) (?:did not arrive|gave no sign)",
    r"rank (\d+) (?:arrived, but|left the job)",
    r"did not find rank (0)",
    r"rank (0) (?:died|stopped answering)",
    r"lost rank (\d+)",
]


@dataclasses.dataclass
class Plan:
    launcher: str
    ranks: int
    backend: str
    threads: int
    progress: str
    trace: bool
    moment: str
    at: float  # How far into the moment, from 0 to 1.
    faults: list  # Of a rank or "launcher", and a signal's name or "PAUSE".


def plan_leg(rng):
    plan = Plan(
        launcher=rng.choice(["nproc", "run", "restarts", "restarts", "hand"]),
        ranks=rng.choice([2, 2, 3, 3, 4, 5]),
        backend=rng.choice(["shm", "tcp"]),
        threads=rng.choice([1, 1, 1, 2]),
        progress=rng.choice(["caller", "thread"]),
        trace=rng.random() < 0.15,
        moment=rng.choice(MOMENTS),
        at=rng.random(),
        faults=[],
    )
    targets = list(range(plan.ranks))
    if plan.launcher != "hand":
        targets += ["launcher"] * (plan.ranks // 2)
    for _ in range(rng.choice([1, 1, 2])):
        target = rng.choice(targets)
        targets = [other for other in targets if other != target]
        kinds = ["KILL", "KILL", "TERM", "TERM", "INT", "USR1", "HUP", "PAUSE"]
        kinds += [] if target == "launcher" else ["KILL", "SEGV", "ABRT", "STOP", "STOP"]
        plan.faults.append((target, rng.choice(kinds)))
    if sum(kind == "STOP" for _, kind in plan.faults) == plan.ranks:
        plan.faults.pop()  # A job that is suspended whole is no error.
    return plan


def ranks_blamed_in(text):
    blamed = set()
    for pattern in ACCUSATIONS:
        for ranks in re.findall(pattern, text):
            for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranks):
                blamed |= set(range(int(first), int(last or first) + 1))
    return blamed


class Leg:
    def __init__(self, trial, plan, job):
        self.trial, self.plan, self.job = trial, plan, job
        self.hit, self.frozen = [], []
        self.step_before = checkpoint_step(trial.out / CHECKPOINT) or 0

    def start(self):
        trial, plan = self.trial, self.plan
        train = trial.load.command(trial.lockstep, trial.out)
        train += ["--resume", "--backend", plan.backend, "--threads", str(plan.threads)]
        train += ["--checkpoint-every", str(trial.load.steps // 7)]
        train += ["--timeout", str(trial.timeout if plan.faults else 30)]
        train += ["--trace", str(trial.out)] if plan.trace else []
        flags = ["--grace-period", str(2 * trial.timeout + 2)]
        flags += ["--max-restarts", "2"] if plan.launcher == "restarts" else []
        self.job.remark(plan)
        self.job.start_ranks(plan.launcher, plan.ranks, train, flags)

    def await_moment(self):
        job, moment, at = self.job, self.plan.moment, self.plan.at
        if moment == "rendezvous":
            time.sleep(0.002 + 0.02 * at)
        elif moment != "start-up":
            job.wait_until(lambda: " ranks (cpu" in job.output(), pause=0.003)
        if moment in ("training", "saving"):
            time.sleep(0.1 * at)
        if moment == "saving":
            job.wait_until(lambda: self.trial.is_being_written(CHECKPOINT), 0.5, pause=0.0005)
        if moment in ("last", "exit"):
            model = self.trial.out / MODEL
            before = model.exists() and model.stat().st_mtime_ns
            job.wait_until(lambda: (model.exists() and model.stat().st_mtime_ns) != before)
            time.sleep((0.002 if moment == "last" else 0.01) * at * at)

    def inject(self):
        job = self.job
        wanted = {target for target, _ in self.plan.faults} - {"launcher"}
        job.wait_until(lambda: wanted <= set(job.rank_pids()))
        pids = job.rank_pids() | {"launcher": job.tops[0].pid}
        self.await_moment()
        for target, kind in self.plan.faults:
            if target in pids and job.send(pids[target], "STOP" if kind == "PAUSE" else kind):
                self.hit.append((target, kind))
        self.frozen = [pids[target] for target, kind in self.hit if kind == "STOP"]
        for pid in [pids[target] for target, kind in self.hit if kind == "PAUSE"]:
            time.sleep(PAUSE_SECONDS)
            job.send(pid, "CONT")

    def problems(self):
        if problem := self.job.wait_for_end(self.frozen):
            yield problem
            return
        step = checkpoint_step(self.trial.out / CHECKPOINT)
        if step is None:
            yield "damaged checkpoint"
            return
        text, codes = self.job.output(), [top.returncode for top in self.job.tops]
        stopped = re.findall(r"Stopped after step (\d+) of \d+, and saved", text)
        done, trained = all(code == 0 for code in codes), step == self.trial.load.steps
        kinds = {kind for _, kind in self.hit} - {"PAUSE"}
        if step < self.step_before:
            yield "checkpoint went back"
        if stopped and step < int(stopped[-1]):
            yield "said saved, but did not"
        if done and not (trained and (self.trial.out / MODEL).exists()):
            yield "exit 0 without finishing"
        if not kinds and not done:
            yield "failed without a fault"
        if 2 in codes:
            yield "exit 2 without bad input"
        is_orderly = kinds and kinds <= ORDERLY
        if is_orderly and self.plan.moment in ("training", "saving") and not (stopped or trained):
            yield "orderly stop did not save"

        guilty = {target for target, kind in self.hit if kind != "PAUSE"}
        if "launcher" in guilty:
            return
        blamed, by_hand = ranks_blamed_in(text), self.job.by_hand
        if blamed and not blamed & guilty:
            yield "wrong rank blamed"
        elif blamed - guilty and not by_hand:
            yield "a healthy rank blamed too"
        # By hand, with every rank hit or the work done, nobody is left to name anyone.
        has_witness = not by_hand or not (trained or len(guilty) == self.plan.ranks)
        if kinds and has_witness and not (done or blamed or is_orderly or stopped):
            yield "no rank named"
        if self.plan.launcher == "restarts" and not done and not kinds & ORDERLY:
            yield "restart did not finish the job"


def run(trial):
    rng = trial.rng
    plans = [plan_leg(rng) for _ in range(rng.choice([1, 2, 2, 3]))]
    last = dataclasses.replace(plan_leg(rng), faults=[], launcher="nproc", ranks=rng.randint(1, 4))
    for number, plan in enumerate([*plans, last]):
        with trial.new_job(f"leg{number}", plan.progress) as job:
            leg = Leg(trial, plan, job)
            leg.start()
            if plan.faults:
                leg.inject()
            for problem in leg.problems():
                codes = [top.returncode for top in job.tops]
                where = f"{plan.launcher} x{plan.ranks} {plan.backend} at {plan.moment}"
                trial.note(problem, f"leg {number}: {where}, {leg.hit} gave {codes}")
            is_done = all(top.returncode == 0 for top in job.tops)
        trial.faults += [kind for _, kind in leg.hit]
        # Finished early: start again, to have something to break.
        if number + 1 < len(plans) and checkpoint_step(trial.out / CHECKPOINT) == trial.load.steps:
            if is_done:
                trial.compare_with_unbroken()
            shutil.rmtree(trial.out)

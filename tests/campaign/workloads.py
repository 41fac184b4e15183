"""The runs that trials break, and their unbroken results."""

import dataclasses
import random
import resource
import subprocess
from pathlib import Path

# A run takes this long in any build: time enough to break it, and no more.
CPU_SECONDS = 0.15
FEWEST_STEPS = 40

MODELS = {
    "mlp": "mlp --data synthetic --width 24 --batch 50 --dropout 0.1",
    "table": "mlp --data TABLE --target y --width 32 --batch 37 --optimizer adamw --clip 1 "
    "--schedule cosine --warmup 9",
    "gpt": "gpt --data TEXT --layers 1 --heads 2 --width 16 --context 16 --batch 8 --dropout 0.1",
    "cnn": "cnn --data synthetic --channels 2 --width 8 --batch 16",
}


@dataclasses.dataclass
class Workload:
    name: str
    flags: list[str]
    reference: Path
    steps: int = 0

    def command(self, lockstep, out, evaluations=4):
        return [
            *(lockstep, "train", *self.flags, "--exact", "--device", "cpu", "--out", str(out)),
            *("--steps", str(self.steps), "--eval-every", str(self.steps // evaluations)),
        ]

    def run_unbroken(self, lockstep, steps, evaluations):
        """Returns the processor's time for it."""
        self.steps = steps
        command = self.command(lockstep, self.reference, evaluations)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([*command, "--threads", "1", "--overwrite"], check=True, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def write_data(work):
    rng = random.Random(1)
    rows = [(rng.gauss(0, 1), rng.random(), rng.choice("abc")) for _ in range(700)]
    lines = [f"{u:.4f},{v:.4f},{k},{2 * u + v + (k == 'a'):.4f}\n" for u, v, k in rows]
    (work / "table.csv").write_text("u,v,k,y\n" + "".join(lines))
    (work / "text.txt").write_text("".join(lines[:400]))
    return {"TABLE": str(work / "table.csv"), "TEXT": str(work / "text.txt")}


def prepare(lockstep, work):
    paths, loads = write_data(work), []
    for name, flags in MODELS.items():
        load = Workload(name, [paths.get(w, w) for w in flags.split()], work / f"reference-{name}")
        short = load.run_unbroken(lockstep, FEWEST_STEPS, 1)
        long = load.run_unbroken(lockstep, 5 * FEWEST_STEPS, 1)
        step = max((long - short) / (4 * FEWEST_STEPS), 1e-4)
        load.run_unbroken(lockstep, max(FEWEST_STEPS, round(CPU_SECONDS / step)), 4)
        loads.append(load)
    return loads

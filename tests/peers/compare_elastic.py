"""Times `lockstep train --elastic` on Fashion-MNIST: a recovery, steady faults, and no faults.

Progress is read from metrics.jsonl, which is buffered, so a recovery's time is an upper bound.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from compare import figure, heading, interleave, middle, ratio, row

FAULT_PERIOD = 10


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("the job has stalled")
        time.sleep(0.002)


class Job:
    """Ranks started by hand, which train until they are killed."""

    def __init__(self, args: argparse.Namespace, folder: Path, model: str, elastic: bool) -> None:
        self.folder = folder
        self.command = [
            args.bin / "lockstep",
            "train",
            model,
            "--data",
            args.data,
            "--device",
            "cpu",
        ]
        self.command += ["--out", folder, "--steps", "1000000000", "--eval-every", "1000000000"]
        self.command += ["--elastic"] if elastic else []
        self.ranks: list[subprocess.Popen[bytes]] = []

    def add(self, **variables: object) -> None:
        env = {name: str(value) for name, value in variables.items()} | {"LOCKSTEP_TOKEN": "bench"}
        with (self.folder / "log").open("ab") as log:
            self.ranks.append(subprocess.Popen(self.command, env=os.environ | env, stderr=log))

    def step(self) -> int:
        try:
            with (self.folder / "metrics.jsonl").open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 400))
                return int(re.findall(rb'"step": (\d+),', file.read())[-1])
        except (FileNotFoundError, IndexError):
            return 0

    def changes(self) -> list[dict[str, int]]:
        return [json.loads(line) for line in (self.folder / "ranks.jsonl").read_text().splitlines()]

    def kill(self, rank: int) -> float:
        """The seconds until the survivors have finished a step."""
        known, began = len(self.changes()), time.perf_counter()
        victim = self.ranks.pop(rank)
        victim.kill()
        wait_until(lambda: len(self.changes()) > known)
        committed = self.changes()[-1]["step"]
        wait_until(lambda: self.step() > committed)
        seconds = time.perf_counter() - began
        victim.wait()
        return seconds

    def join(self) -> None:
        known = len(self.changes())
        self.add(LOCKSTEP_JOIN=re.findall(r"--join (\S+)", (self.folder / "log").read_text())[-1])
        wait_until(lambda: len(self.changes()) > known)

    def mark(self) -> tuple[int, float]:
        """A step, and the time at which it was written."""
        before = self.step()
        wait_until(lambda: self.step() > before)
        return self.step(), time.perf_counter()


@contextmanager
def running(args: argparse.Namespace, model: str, ranks: int, elastic: bool) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder, socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        job = Job(args, Path(folder), model, elastic)
        try:
            for rank in range(ranks):
                job.add(RANK=rank, WORLD_SIZE=ranks, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
            wait_until(job.step)
            yield job
        finally:
            for process in job.ranks:
                process.kill()
                process.wait()


def recoveries(args: argparse.Namespace, victim: int) -> list[float]:
    seconds = []
    with running(args, "mlp", 4, elastic=True) as job:
        for _ in range(5):
            job.mark()
            seconds.append(job.kill(victim))
            job.join()
    return seconds


def speed(args: argparse.Namespace, model: str, seconds: int, elastic: bool, faults: int) -> float:
    """Steps per second on two ranks, of which the first and the second are killed in turn."""
    with running(args, model, 2, elastic) as job:
        first, began = job.mark()
        for fault in range(faults):
            time.sleep(max(0, began + fault * FAULT_PERIOD - time.perf_counter()))
            job.kill(fault % 2)
            job.join()
        time.sleep(max(0, began + seconds - time.perf_counter()))
        last, ended = job.mark()
    return (last - first) / (ended - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of Fashion-MNIST")
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="has lockstep")
    parser.add_argument("--rounds", type=int, default=1, help="each takes about a minute")
    args = parser.parse_args()

    heading("mlp on 4 ranks: killed", "To the next step, ms", "The longest of 5, ms")
    for victim in (0, 3):
        times = [1e3 * seconds for seconds in recoveries(args, victim)]
        row(f"rank {victim}", middle(times), figure(max(times)))

    heading("On 2 ranks", "Plain, steps/s", "Elastic, steps/s", "Elastic over plain")
    for name, model, seconds, faults, rounds in (
        ("mlp, no faults", "mlp", 1, 0, 5),
        ("cnn, no faults", "cnn", 2, 0, 3),
        ("cnn, a kill and a join every 10 s", "cnn", 2 * FAULT_PERIOD, 2, 1),
    ):
        side = partial(speed, args, model, seconds)
        plain, elastic = interleave(
            rounds * args.rounds, partial(side, False, 0), partial(side, True, faults)
        )
        row(name, middle(plain), middle(elastic), ratio(elastic, plain))


if __name__ == "__main__":
    main()

"""Times `--shares auto` beside equal shares, with one of two ranks slowed to a third.

Each rank has a core of its own, and two busy loops compete for the second one. The time is the
whole run's, with its start and the steps that auto takes to find the cut. It needs Linux.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from compare import heading, interleave, middle, ratio, row

DEADLINE = 900


@contextmanager
def on_core(core: int, command: list[object], **env: object) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [str(word) for word in ["taskset", "-c", core, *command]],
        env=os.environ | {name: str(value) for name, value in env.items()},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def train(args: argparse.Namespace, models: set[bytes], *flags: str) -> float:
    """Returns the seconds, and adds the final weights to `models`."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    with ExitStack() as stack:
        out = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "run"
        for _ in range(2):
            stack.enter_context(on_core(cores[1], ["sh", "-c", "while :; do :; done"]))
        command: list[object] = [args.bin / "lockstep", "train", "cnn", "--data", "synthetic"]
        command += ["--exact", "--batch", 256, "--steps", args.steps, "--eval-every", args.steps]
        command += ["--device", "cpu", "--threads", 1, "--out", out, *flags]
        job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        start = time.perf_counter()
        ranks = [
            stack.enter_context(on_core(core, command, RANK=rank, **job))
            for rank, core in enumerate(cores)
        ]
        for rank in ranks:
            messages = rank.communicate(timeout=DEADLINE)[1]
            if rank.returncode != 0:
                sys.exit(messages)
        models.add((out / "model.safetensors").read_bytes())
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="has lockstep")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("this needs two cores")
    models: set[bytes] = set()
    sides = partial(train, args, models), partial(train, args, models, "--shares", "auto")
    equal, auto = interleave(args.rounds, *sides)
    heading("Equal shares, s", "Auto, s", "Equal over auto", "Same bytes")
    row(middle(equal), middle(auto), ratio(equal, auto), "yes" if len(models) == 1 else "NO")
    sys.exit(len(models) != 1)


if __name__ == "__main__":
    main()

"""Times Lockstep and its peers side by side, and prints the ratios as Markdown tables.

Each round runs both sides once, in turn, so that a noisy machine disturbs them alike. A ratio is
the median over the rounds, followed by the lowest and the highest. Nothing is installed: PyTorch
must be importable by this Python (`PYTHON=venv/bin/python ./dev bench`), and Open MPI on the PATH.
"""

import argparse
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
MODELS = ["toy", "mlp", "cnn", "gpt"]
SHAPES = [(1, 1), (1, 2), (2, 1)]  # ranks, threads
# Without these, glibc hands PyTorch's large tensors back to the system at every step.
TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
MPI_TRANSPORTS = {"tcp": "self,tcp --mca btl_tcp_if_include lo", "shm": "self,vader"}

Result = dict[str, Any]


def run(command: Iterable[object], env: dict[str, str] | None = None) -> list[Result]:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env=os.environ | (env or {}), capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def interleave(rounds: int, *sides: Callable[[], Any]) -> list[list[Any]]:
    """Each side's results. The order is reversed in every other round."""
    results: list[list[Any]] = [[] for _ in sides]
    for turn in range(rounds):
        for index in range(len(sides))[:: -1 if turn % 2 else 1]:
            results[index].append(sides[index]())
    return results


def column(results: list[Result], key: str = "median_ms") -> list[float]:
    return [float(result[key]) for result in results]


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def middle(values: list[float]) -> str:
    return figure(statistics.median(values))


def ratio(above: list[float], below: list[float], factor: float = 1) -> str:
    ratios = [factor * a / b for a, b in zip(above, below, strict=True)]
    return f"{middle(ratios)}x ({figure(min(ratios))}-{figure(max(ratios))})"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


class Comparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.lockstep = args.bin / "lockstep"

    def ours(self, model: str, ranks: int, threads: int, *flags: object) -> Result:
        command = [self.lockstep, "bench", "step", model, "--device", "cpu", "--nproc", ranks]
        return run([*command, "--threads", threads, "--seconds", self.args.seconds, *flags])[0]

    def pytorch(self, model: str, ranks: int, threads: int) -> Result:
        command: list[object] = [sys.executable]
        if ranks > 1:
            # The batch policy keeps gloo's threads from preempting the ranks.
            command = [*(["chrt", "-b", "0"] if shutil.which("chrt") else []), sys.executable]
            command += ["-m", "torch.distributed.run", "--nproc-per-node", ranks]
            command += ["--master-addr", "127.0.0.1"]
        command += [HERE / "torch_peer.py", "step", model, "--pool-first", "--threads", threads]
        return run([*command, "--seconds", self.args.seconds], TUNED_MALLOC)[0]

    def launch(self) -> None:
        def timed(command: list[object], repeats: int) -> float:
            times = []
            for _ in range(repeats):
                start = time.perf_counter()
                run(command)
                times.append(1e3 * (time.perf_counter() - start))
            return statistics.median(times)

        ours, theirs = interleave(
            self.args.rounds,
            partial(timed, [self.args.bin / "toy_ddp", "--nproc", 2, "--device", "cpu"], 9),
            partial(timed, [sys.executable, HERE / "torch_toy_ddp.py"], 1),
        )
        heading("Launch to exit", "Lockstep, ms", "PyTorch, ms", "Speed-up")
        row("toy_ddp, 2 ranks", middle(ours), middle(theirs), ratio(theirs, ours))

    def steps(self) -> None:
        heading("Step", "Ranks x threads", "Lockstep, ms", "PyTorch, ms", "Speed-up",
                "Lockstep, MiB", "PyTorch, MiB", "Memory")  # fmt: skip
        for model in self.args.models:
            for shape in SHAPES:
                ours, theirs = interleave(
                    self.args.rounds,
                    partial(self.ours, model, *shape),
                    partial(self.pytorch, model, *shape),
                )
                times = column(ours), column(theirs)
                memory = [statistics.median(column(s, "peak_rss_mib")) for s in (ours, theirs)]
                row(model, "{} x {}".format(*shape), *map(middle, times), ratio(*times[::-1]),
                    *map(figure, memory), f"1/{memory[1] / memory[0]:.1f}")  # fmt: skip

    def costs(self) -> None:
        heading("Model", "Samples per second, 2 ranks over 1", "Exact mode over ordinary, 2 ranks",
                "With the loader over without")  # fmt: skip
        for model in self.args.models:
            micro = ("--micro-batch", {"toy": 5, "gpt": 2}.get(model, 16))
            runs: list[tuple[Any, ...]] = [
                (1, 1),
                (2, 1),
                (2, 1, *micro),
                (2, 1, *micro, "--exact"),
                (2, 1, "--with-loader"),
            ]
            sides = (partial(self.ours, model, *flags) for flags in runs)
            one, two, ordinary, exact, loading = map(column, interleave(self.args.rounds, *sides))
            row(model, ratio(one, two, 2), ratio(exact, ordinary), ratio(loading, two))

    def allreduce(self) -> None:
        heading(
            "All-reduce, 2 ranks", "Bytes", "Lockstep, µs", "Open MPI, µs", "Time, ours over MPI's"
        )
        for backend, transport in MPI_TRANSPORTS.items():
            mpirun = f"mpirun --allow-run-as-root -n 2 --mca pml ob1 --mca btl {transport}"
            command = [self.lockstep, "bench", "allreduce", "--device", "cpu", "--backend", backend]
            ours, theirs = interleave(
                self.args.rounds,
                partial(run, command),
                partial(run, [*mpirun.split(), self.args.bin / "mpi_peer"]),
            )
            for i, size in enumerate(ours[0]):
                a, b = ([1e3 * r[i]["median_ms"] for r in side] for side in (ours, theirs))
                row(backend, f"{size['bytes']:,}", middle(a), middle(b), ratio(a, b))

    def matmul(self) -> None:
        heading("Linear layer: rows x in x out", "Lockstep, GFLOP/s", "Eigen", "Peak", "Speed-up")
        rounds = [run([self.args.bin / "matmul_peer"]) for _ in range(self.args.rounds)]
        for results in map(list, zip(*rounds, strict=True)):
            rates = [column(results, key) for key in ("lockstep", "eigen", "peak")]
            row(results[0]["shape"], *map(middle, rates), ratio(rates[0], rates[1]))


def main() -> None:
    has_torch = importlib.util.find_spec("torch") is not None
    no_torch = None if has_torch else f"{sys.executable} cannot import torch; set PYTHON"
    no_mpi = None if shutil.which("mpirun") else "Open MPI's mpirun is not on the PATH"
    obstacles = {
        "launch": no_torch,
        "steps": no_torch,
        "costs": None,
        "allreduce": no_mpi,
        "matmul": None,
    }

    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=obstacles, default=list(obstacles))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each measurement")
    parser.add_argument("--bin", type=Path, default=HERE.parents[2] / "build" / "bin")
    args = parser.parse_args()
    for part in args.parts:
        if obstacles[part]:
            print(f"Skipping {part}: {obstacles[part]}.", file=sys.stderr)
        else:
            getattr(Comparison(args), part)()


if __name__ == "__main__":
    main()

"""Times Lockstep and its peers side by side, and prints the ratios as Markdown tables.

Each round runs both sides once, in turn, so that a noisy machine disturbs them alike. A ratio is
the median over the rounds, followed by the lowest and the highest. This script installs nothing:
its Python must have PyTorch (`PYTHON=venv/bin/python ./dev bench`), and mpirun be on the PATH.
"""

import argparse
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
MODELS = ["toy", "mlp", "cnn", "gpt", "resnet", "llama"]
SHAPES = ["1x1", "2x1", "1x2"]  # Ranks by threads.
MICRO_BATCHES = {"toy": 5, "mlp": 16, "cnn": 16, "gpt": 2, "resnet": 8, "llama": 2}  # Four a rank.
AVX2_ONLY = {"LOCKSTEP_ISA": "avx2", "ATEN_CPU_CAPABILITY": "avx2",
             "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}  # fmt: skip
# Without these, glibc hands PyTorch's large tensors back to the system at every step.
TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
MPI_TRANSPORTS = {"tcp": "self,tcp --mca btl_tcp_if_include lo", "shm": "self,vader"}
PROGRAMS = {  # What each part runs.
    "launch": ["toy_ddp"],
    "steps": ["lockstep"],
    "compile": ["lockstep"],
    "costs": ["lockstep"],
    "link": ["lockstep"],
    "generation": ["lockstep"],
    "allreduce": ["lockstep", "mpi_peer"],
    "matmul": ["matmul_peer"],
}
PACKAGES = {"launch": ["torch"], "steps": ["torchvision"], "compile": ["torchvision"],
            "link": ["torch"], "generation": ["torch", "gguf", "safetensors"]}  # fmt: skip

Result = dict[str, Any]


def execute(
    command: Iterable[object], env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env=os.environ | (env or {}), capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")
    return done


def run(command: Iterable[object], env: dict[str, str] | None = None) -> list[Result]:
    lines = execute(command, env).stdout.splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def with_second_try(measure: Callable[..., Any], *args: object) -> Any:
    """For PyTorch, whose processes now and then abort as they exit."""
    try:
        return measure(*args)
    except SystemExit as failure:
        print(f"{failure}\nTrying once more.", file=sys.stderr)
        return measure(*args)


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


def with_spread(ratios: list[float]) -> str:
    return f"{middle(ratios)}x ({figure(min(ratios))}-{figure(max(ratios))})"


def ratio(above: list[float], below: list[float], factor: float = 1) -> str:
    return with_spread([factor * a / b for a, b in zip(above, below, strict=True)])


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

    def pytorch(self, model: str, ranks: int, threads: int, *flags: object) -> Result:
        command: list[object] = [sys.executable]
        if ranks > 1:
            # The batch policy keeps gloo's threads from preempting the ranks.
            command = [*(["chrt", "-b", "0"] if shutil.which("chrt") else []), sys.executable]
            command += ["-m", "torch.distributed.run", "--nproc-per-node", ranks]
            command += ["--master-addr", "127.0.0.1"]
        command += [HERE / "torch_peer.py", "step", model, "--pool-first", "--threads", threads]
        if model in self.args.compiled:
            command.append("--compile")
        return run([*command, "--seconds", self.args.seconds, *flags], TUNED_MALLOC)[0]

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
            partial(with_second_try, timed, [sys.executable, HERE / "torch_toy_ddp.py"], 1),
        )
        heading("Launch to exit", "Lockstep, ms", "PyTorch, ms", "Speed-up")
        row("toy_ddp, 2 ranks", middle(ours), middle(theirs), ratio(theirs, ours))

    def steps(self) -> None:
        heading("Step", "Ranks x threads", "Lockstep, ms", "PyTorch, ms", "Speed-up",
                "Lockstep, MiB", "PyTorch, MiB", "Memory")  # fmt: skip
        scaling, shapes = [], [tuple(map(int, shape.split("x"))) for shape in self.args.shapes]
        for model in self.args.models:
            # Each round has all of a model's runs, so that its rows can be compared too.
            engines = (self.ours, partial(with_second_try, self.pytorch))
            sides = (partial(engine, model, *shape) for engine in engines for shape in shapes)
            results = interleave(self.args.rounds, *sides)
            ours = dict(zip(shapes, results[: len(shapes)], strict=True))
            theirs = dict(zip(shapes, results[len(shapes) :], strict=True))
            for shape in shapes:
                pair = ours[shape], theirs[shape]
                a, b = map(column, pair)
                memory = [statistics.median(column(side, "peak_rss_mib")) for side in pair]
                row(model, "{} x {}".format(*shape), middle(a), middle(b), ratio(b, a),
                    *map(figure, memory), f"1/{memory[1] / memory[0]:.1f}")  # fmt: skip
            if (1, 1) in shapes and (2, 1) in shapes:
                gains = (ratio(column(s[1, 1]), column(s[2, 1]), 2) for s in (ours, theirs))
                scaling.append((model, *gains))
        heading("Samples per second, 2 ranks over 1", "Lockstep", "PyTorch")
        for cells in scaling:
            row(*cells)

    def compile(self) -> None:
        heading("One thread", "Lockstep, ms", "PyTorch", "torch.compile", "Over the faster")
        for model in self.args.models:
            peers = (partial(self.pytorch, model, 1, 1, f"--{no}compile") for no in ("no-", ""))
            sides = interleave(self.args.rounds, partial(self.ours, model, 1, 1), *peers)
            ours, eager, compiled = map(column, sides)
            faster = min(eager, compiled, key=statistics.median)
            row(model, middle(ours), middle(eager), middle(compiled), ratio(faster, ours))

    def link(self) -> None:
        """At the rate at which gpt's gradients take 0.6 of a step on the free link."""
        ours = [self.lockstep, "bench", "step", "gpt", "--device", "cpu", "--backend", "tcp"]
        exact = [*ours, "--exact", "--micro-batch", MICRO_BATCHES["gpt"]]
        theirs = ["chrt", "-b", 0, sys.executable, HERE / "torch_peer.py", "step", "gpt"]

        def on_link(rate: str, command: list[Any]) -> Result:
            flags = ["--threads", 1, "--seconds", self.args.seconds]
            return run([HERE / "slow_link.sh", rate, *command, *flags], TUNED_MALLOC)[0]

        free = on_link("none", ours)
        rate = f"{32 * free['parameters'] / (0.6 * free['median_ms']) / 1e3:.0f}mbit"
        heading(f"gpt, 2 ranks, {rate}", "Free link, ms", "Slow link, ms", "Slow over free")
        commands = {"Lockstep": ours, "Lockstep, exact": exact, "PyTorch": theirs}
        sides = (partial(with_second_try, on_link, speed, command)
                 for command in commands.values() for speed in ("none", rate))  # fmt: skip
        times = list(map(column, interleave(self.args.rounds, *sides)))
        for name, fast, slow in zip(commands, times[::2], times[1::2], strict=True):
            row(name, middle(fast), middle(slow), ratio(slow, fast))

    def generation(self) -> None:
        command = [sys.executable, HERE / "compare_generation.py", self.args.llama]
        print(execute([*command, "--bin", self.args.bin, "--rounds", self.args.rounds]).stdout)

    def real_run_over_its_steps(self, model: str, bench: Result) -> float:
        """From the summary of `lockstep train`: rank 0's time, over that without the time between
        steps, in which it loads and logs."""
        steps = max(4, round(1e3 * self.args.seconds / bench["median_ms"]))
        with tempfile.TemporaryDirectory() as out:
            command = [self.lockstep, "train", model, "--data", "synthetic", "--device", "cpu"]
            command += ["--nproc", 2, "--threads", 1, "--batch", bench["batch"], "--out", out]
            command += ["--image-size", 128] if model == "resnet" else []
            summary = execute([*command, "--steps", steps, "--eval-every", steps]).stderr
        line = next(line for line in summary.splitlines() if line.startswith("  rank 0 "))
        loading, *within, other = map(float, line.split()[2:])
        return 1 + (loading + other) / sum(within)

    def costs(self) -> None:
        heading("Step time, 2 ranks", "Exact mode over ordinary", "With loading and logging")
        for model in self.args.models:
            micro = ["--micro-batch", MICRO_BATCHES[model]]
            micro += ["--bn-group", MICRO_BATCHES[model]] if model == "resnet" else []
            ordinary, exact = interleave(
                self.args.rounds,
                partial(self.ours, model, 2, 1, *micro),
                partial(self.ours, model, 2, 1, *micro, "--exact"),
            )
            real = self.real_run_over_its_steps(model, ordinary[0])
            row(model, ratio(column(exact), column(ordinary)), f"{figure(real)}x")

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


def obstacle(part: str, args: argparse.Namespace) -> str | None:
    for program in PROGRAMS[part]:
        if not (args.bin / program).exists():
            return f"there is no {args.bin / program}, which ./dev bench builds"
    for package in PACKAGES.get(part, []):
        if importlib.util.find_spec(package) is None:
            return f"{sys.executable} has no {package}; run PYTHON=venv/bin/python ./dev bench"
    if part == "link" and (os.geteuid() != 0 or not shutil.which("tc")):
        return "network namespaces need root and iproute2"
    if part == "generation" and not (args.llama and shutil.which("llama-bench")):
        return "it needs --llama FOLDER, and llama.cpp's llama-bench on the PATH"
    if part == "allreduce" and not shutil.which("mpirun"):
        return "Open MPI's mpirun is not on the PATH"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--compiled", nargs="+", choices=MODELS, default=[],
                        help="the models whose peer is torch.compile")  # fmt: skip
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    parser.add_argument("--llama", type=Path, help="a folder such as SmolLM2-135M's, to generate")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each timing of steps")
    parser.add_argument("--bin", type=Path, default=HERE.parents[1] / "build" / "bin")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {args.rounds}")
    args.bin = args.bin.resolve()
    if args.avx2:
        os.environ.update(AVX2_ONLY)
    obstacles = {part: obstacle(part, args) for part in args.parts}
    for part, reason in obstacles.items():
        if reason:
            print(f"Skipping {part}: {reason}.", file=sys.stderr)
    if all(obstacles.values()):
        sys.exit("Nothing is left to measure.")
    for part, reason in obstacles.items():
        if not reason:
            getattr(Comparison(args), part)()


if __name__ == "__main__":
    main()

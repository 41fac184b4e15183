"""Checks `lockstep explain --what-if` against real steps across slow links.

Each model is traced on two ranks whose link has no limit. The prediction from that trace is then
set beside the median step at each speed, which `lockstep bench step` times with no trace. It needs
Linux, root and two idle cores, and fails if a prediction is off by more than a fifth.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SLOW_LINK = Path(__file__).with_name("slow_link.sh")
TOLERANCE = 0.2
DEADLINE = 300


def figure(key: str, *command: object) -> float:
    done = subprocess.run(
        [str(word) for word in command],
        check=False,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    if done.returncode != 0:
        sys.exit(done.stderr)
    return float(json.loads(done.stdout)[key])


def time_step(args: argparse.Namespace, model: str, rate: str, *flags: str) -> float:
    command = [args.bin / "lockstep", "bench", "step", model, "--device", "cpu", "--threads", 1]
    command += ["--seconds", args.seconds, *(["--exact"] if args.exact else []), *flags]
    return figure("median_ms", SLOW_LINK, rate, *command)


def compare(args: argparse.Namespace, model: str) -> dict[int | None, list[tuple[float, float]]]:
    """Predicted and measured milliseconds by Mbit/s, once for each round. None is the free link."""
    pairs: dict[int | None, list[tuple[float, float]]] = {}
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder:
            explain = [args.bin / "lockstep", "explain", folder, "--what-if"]
            traced = time_step(args, model, "none", "--trace", folder)
            pairs.setdefault(None, []).append((figure("step_ms", *explain, "ranks=2"), traced))
            for mbit in args.mbit:
                predicted = figure("step_ms", *explain, f"gbit={mbit / 1000}")
                pairs.setdefault(mbit, []).append(
                    (predicted, time_step(args, model, f"{mbit}mbit"))
                )
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="holds lockstep")
    parser.add_argument("--models", nargs="+", default=["mlp", "cnn", "gpt"])
    parser.add_argument("--mbit", nargs="+", type=int, default=[2000, 500, 200])
    parser.add_argument("--seconds", type=float, default=1, help="of each timing")
    parser.add_argument("--rounds", type=int, default=3, help="each with a trace of its own")
    parser.add_argument("--exact", action="store_true", help="train in exact mode")
    args = parser.parse_args()

    print("| Model | Link | Predicted, ms | Measured, ms | Error | Worst round |")
    print("|---|---|---|---|---|---|")
    missed = 0
    for model in args.models:
        for mbit, pairs in compare(args, model).items():
            predicted, measured = (statistics.median(column) for column in zip(*pairs, strict=True))
            error = predicted / measured - 1
            worst = max((guess / real - 1 for guess, real in pairs), key=abs)
            missed += abs(error) > TOLERANCE
            link = "free, as traced" if mbit is None else f"{mbit} Mbit/s"
            print(
                f"| {model} | {link} | {predicted:.1f} | {measured:.1f} | {error:+.0%} "
                f"| {worst:+.0%} |",
                flush=True,
            )
    if missed:
        sys.exit(f"{missed} predictions are off by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()

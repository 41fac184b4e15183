"""Trains a tiny llama for one epoch on some text and on ten times as much, in turn, and prints how
the time and the memory grow. The time includes tokenizing. Memory is the most that the process owned,
as Linux reports it, so it leaves out mapped files, which the system may drop.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from compare import HERE, Result, column, heading, interleave, middle, ratio, row

MODEL = HERE.parent / "fixtures" / "llama" / "qwen2"


def write_data(path: Path, size: int) -> None:
    words = (HERE.parent / "fixtures" / "gpt" / "text.txt").read_text().split()
    draw = random.Random(0)
    with path.open("w") as file:
        while file.tell() < size:
            prompt, answer = (" ".join(draw.choices(words, k=count)) for count in (20, 10))
            line = json.dumps({"prompt": prompt, "completion": answer})
            file.write((line if path.suffix == ".jsonl" else f"{prompt} {answer}") + "\n")


def epoch(lockstep: Path, data: Path) -> Result:
    flags = ["--init", MODEL, "--data", data, "--out", data.parent / "run", "--overwrite"]
    command = [str(word) for word in (lockstep, "train", "llama", *flags, "--threads", 1)]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
            time.sleep(0.005)
    if child.returncode != 0:
        sys.exit(f"{' '.join(command)} failed")
    return {"seconds": time.perf_counter() - start, "mib": peak / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="has lockstep")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bytes", type=int, default=300_000, help="of the smaller file")
    args = parser.parse_args()
    heading("Data", "Seconds", "With 10x", "Ratio", "MiB", "With 10x")
    for name, suffix in ("Text", ".txt"), ("JSON lines", ".jsonl"):
        with tempfile.TemporaryDirectory() as folder:
            files = {times: Path(folder) / f"{times}{suffix}" for times in (1, 10)}
            for times, file in files.items():
                write_data(file, times * args.bytes)
            sides = [partial(epoch, args.bin / "lockstep", file) for file in files.values()]
            results = interleave(args.rounds, *sides)
        small, large = (column(result, "seconds") for result in results)
        memory = [middle(column(result, "mib")) for result in results]
        row(name, middle(small), middle(large), ratio(large, small), *memory)


if __name__ == "__main__":
    main()

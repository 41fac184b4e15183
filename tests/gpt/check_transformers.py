"""Compares Lockstep with Transformers on a real GPT-2, and exits with 1 if they differ.

    python tests/gpt/check_transformers.py [--build build] [FOLDER or hub name]

It needs a build with tests, about 4 GB of memory, and the packages torch and transformers.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import reference
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

TOLERANCE = 1e-3


def scrambled_text() -> str:
    """Every character that Python knows, and then seeded mixtures of the hard texts' pieces."""
    known = (chr(code) for code in range(sys.maxunicode + 1))
    # "'s" is one word only after a letter, a digit or a space, so each character's class shows.
    every = [f"{c}'s" for c in known if unicodedata.category(c) not in ("Cn", "Cs", "Co")]
    pool, draw = "".join(reference.HARD_TEXTS), random.Random(0)
    starts = (draw.randrange(len(pool)) for _ in range(50_000))
    return "".join(every + [pool[start : start + draw.randint(1, 15)] for start in starts])


class Comparison:
    def __init__(self, build: Path, scratch: Path) -> None:
        self.build, self.scratch, self.passed = build, scratch, True

    def report(self, passed: bool, finding: str) -> None:
        print("ok  " if passed else "FAIL", finding, flush=True)
        self.passed &= passed

    def near(self, what: str, ours: Any, theirs: Any, tolerance: float = TOLERANCE) -> None:
        gap = np.abs(np.asarray(ours) - np.asarray(theirs)).max()
        self.report(bool(gap <= tolerance), f"{what}: largest difference {gap:.1e}")

    def run(self, program: str, *args: object) -> str:
        command = [str(word) for word in (self.build / program, *args)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.decode()

    def probe(self, what: str, folder: Path, text: str) -> Any:
        source, result = self.scratch / "text", self.scratch / "result.npy"
        source.write_bytes(text.encode())
        self.run("tests/bin/gpt_probe", what, folder, source, result)
        return np.load(result)

    def check_folder(self, name: str, folder: Path, texts: list[str]) -> None:
        tokenizer, model = AutoTokenizer.from_pretrained(folder), reference.load_model(folder)
        expected = [tokenizer.encode(text, verbose=False) for text in texts]
        same = [self.probe("tokens", folder, text).tolist() for text in texts] == expected
        self.report(same, f"{name}: {sum(map(len, expected))} token ids")

        passage = reference.TEXT.read_text()[:120]
        logits = reference.logits(model, tokenizer.encode(passage))
        self.near(f"{name}: logits", self.probe("logits", folder, passage), logits)

        greedy = tokenizer.decode(reference.greedy(model, tokenizer.encode(reference.PROMPT), 40))
        flags = ("--prompt", reference.PROMPT, "--tokens", 40, "--temperature", 0)
        ours = self.run("bin/lockstep", "predict", folder, *flags)
        self.report(ours == greedy + "\n", f"{name}: greedy continuation {ours!r}")

    def train(self, name: str, *flags: object) -> Path:
        out = self.scratch / name
        self.run("bin/lockstep", "train", "gpt", "--data", reference.TEXT, "--out", out, *flags)
        return out

    def check_fine_tuning(self, folder: Path) -> Path:
        sizes = ("--steps", reference.STEPS, "--batch", reference.BATCH)
        flags = ("--init", folder, "--context", reference.WINDOW, "--no-shuffle", "--nproc", 1)
        out = self.train("tuned", *sizes, *flags)
        lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        ours = [line["loss"] for line in lines if "loss" in line]
        tokens = AutoTokenizer.from_pretrained(folder).encode(reference.TEXT.read_text())
        theirs = reference.fine_tune(reference.load_model(folder), tokens)
        self.near(f"fine-tuning losses {np.round(ours, 4)}", ours, theirs)
        return out


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    parser.add_argument("--build", type=Path, default=Path("build"))
    args = parser.parse_args()
    folder = Path(args.model)
    if not folder.is_dir():
        wanted = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
        folder = Path(snapshot_download(args.model, allow_patterns=wanted))

    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(args.build, Path(scratch))
        comparison.check_folder("original", folder, [*reference.HARD_TEXTS, scrambled_text()])
        joined = ["".join(reference.HARD_TEXTS)]
        comparison.check_folder("fine-tuned", comparison.check_fine_tuning(folder), joined)
        small = ("--width", 32, "--layers", 1, "--batch", 4, "--steps", 200, "--nproc", 1)
        comparison.check_folder("byte model", comparison.train("bytes", *small), joined)
    return 0 if comparison.passed else 1


if __name__ == "__main__":
    sys.exit(main())

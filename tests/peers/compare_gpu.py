"""Times a training step on one GPU beside PyTorch, at the same precision, for `./dev gpu-check`.

Both sides wait for the GPU after each step. A missed target is shown, and is no failure. What does
not fit into the time budget is shown as not measured.
"""

import argparse
import array
import importlib.util
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEER = Path(__file__).resolve().parent / "torch_peer.py"
TARGETS = {"toy": 5.0, "mlp": 5.0, "cnn": 1.0, "gpt": 1.5}  # over eager PyTorch, on an H100
COMPILED_TARGET = 1.0  # GPT-2 124M over torch.compile; the goal is 1.15
MOST_EXACT_COST = 1.1
GPT2_VOCABULARY = 50257
GPT2 = "--width 768 --heads 12 --layers 12 --context 1024 --rows 16 --precision bf16"
# Small enough for the emulator, and for PyTorch on the CPU.
TINY = {"gpt": "--width 16 --heads 2 --layers 1 --context 4 --rows 1"}
SKIPPED = 77


def write_tokens(path: Path, vocabulary: int, count: int) -> None:
    """A .npy file of random tokens. The largest one sets the model's vocabulary."""
    tokens = array.array("H", random.Random(0).choices(range(vocabulary), k=count))
    tokens[0] = vocabulary - 1
    order = "<" if sys.byteorder == "little" else ">"
    header = f"{{'descr': '{order}u2', 'fortran_order': False, 'shape': ({count},), }}"
    path.write_bytes(b"\x93NUMPY\x01\x00\x76\x00" + f"{header:117}\n".encode() + tokens.tobytes())


def fastest(times: list[float | None]) -> float | None:
    return min((ms for ms in times if ms is not None), default=None)


class GpuComparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.deadline = time.monotonic() + args.budget
        self.has_torch = importlib.util.find_spec("torch") is not None
        self.failed = False

    def median_ms(self, command: list[object]) -> float | None:
        words = [str(word) for word in [*command, "--seconds", 0.01 if self.args.rehearse else 1]]
        left = max(self.deadline - time.monotonic(), 0)
        try:
            done = subprocess.run(words, check=False, capture_output=True, text=True, timeout=left)
        except subprocess.TimeoutExpired:
            return None
        if done.returncode != 0:
            print(f"{' '.join(words)} failed:\n{done.stderr}", file=sys.stderr)
            self.failed = True
            return None
        return float(json.loads(done.stdout.splitlines()[-1])["median_ms"])

    def ours(self, model: str, *flags: object) -> float | None:
        command = [self.args.lockstep, "bench", "step", model, "--device", "cuda", "--devices", 0]
        return self.median_ms([*command, *flags])

    def pytorch(self, model: str, *flags: object) -> float | None:
        if not self.has_torch:
            return None
        device = "cpu" if self.args.rehearse else "cuda"
        command = [sys.executable, PEER, "step", model, "--pool-first", "--device", device]
        return self.median_ms([*command, *flags])

    def shown(self, value: float | None, unit: str = "") -> str:
        if value is None:
            return "not measured"
        return "ran" if self.args.rehearse else f"{value:.3g}{unit}"

    def row(
        self, name: str, ours: list[float | None], theirs: float | None, target: float | None = None
    ) -> None:
        best = fastest(ours)
        speed_up = theirs / best if theirs and best else None
        verdict = "none" if target is None else f"{target:.3g}x"
        if target and speed_up and not self.args.rehearse:
            verdict += ", met" if speed_up >= target else ", MISSED"
        cells = [name, *map(self.shown, [*ours, theirs]), self.shown(speed_up, "x"), verdict]
        print("|", " | ".join(cells), "|", flush=True)

    def small_models(self) -> None:
        for model, target in TARGETS.items():
            flags = TINY.get(model, "--rows 1").split() if self.args.rehearse else []
            ours = [self.ours(model, *flags), self.ours(model, *flags, "--cuda-graph")]
            self.row(f"{model}, f32", ours, self.pytorch(model, *flags), target)

    def gpt2(self) -> None:
        flags = (f"{TINY['gpt']} --precision bf16" if self.args.rehearse else GPT2).split()
        vocabulary = 300 if self.args.rehearse else GPT2_VOCABULARY
        with tempfile.TemporaryDirectory() as folder:
            tokens = Path(folder, "tokens.npy")
            write_tokens(tokens, vocabulary, 1 << 20)
            own = [*flags, "--data", tokens]
            ours = [self.ours("gpt", *own), self.ours("gpt", *own, "--cuda-graph")]
            # One micro-batch, so that both do the same products.
            own += ["--exact", "--micro-batch", flags[flags.index("--rows") + 1]]
            exact = [self.ours("gpt", *own), self.ours("gpt", *own, "--cuda-graph")]
        theirs = [*flags, "--vocab", vocabulary]
        self.row("GPT-2 124M, bf16, beside eager PyTorch", ours, self.pytorch("gpt", *theirs))
        compiled = None if self.args.rehearse else self.pytorch("gpt", *theirs, "--compile")
        self.row("The same, beside torch.compile", ours, compiled, COMPILED_TARGET)
        self.row("In exact mode, beside Lockstep without", exact, fastest(ours), 1 / MOST_EXACT_COST)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lockstep", type=Path, help="the lockstep program")
    parser.add_argument("--budget", type=float, default=300, help="seconds for everything")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, and no figures")
    comparison = GpuComparison(parser.parse_args())
    print("| Step | Lockstep, ms | With --cuda-graph, ms | Peer, ms | Best speed-up | Target |")
    print("|---" * 6 + "|", flush=True)
    comparison.small_models()
    comparison.gpt2()
    if comparison.failed:
        return 1
    if not comparison.has_torch:
        print(f"{sys.executable} cannot import torch, so only Lockstep was timed; set PYTHON")
        return SKIPPED
    return 0


if __name__ == "__main__":
    sys.exit(main())

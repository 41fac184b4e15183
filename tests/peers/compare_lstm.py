"""Times the step of apps/examples/lstm.cpp and of the same model in PyTorch, in turn, on the CPU.

Each side trains for 100 steps, and the last 50 are timed, with their loading. PyTorch has oneDNN's
fused LSTM, a fused Adam, flushed denormals and a malloc that keeps its memory.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from compare import HERE, TUNED_MALLOC, heading, interleave, middle, ratio, row

STEPS, TIMED = 100, 50
BATCH, CONTEXT = 32, 64


def train_in_pytorch(text: bytes) -> None:
    import torch
    from torch import nn

    torch.set_flush_denormal(True)
    rows = torch.tensor(list(text)).reshape(-1, CONTEXT + 1)
    embedding, head = nn.Embedding(256, 64), nn.Linear(256, 256)
    lstm = nn.LSTM(64, 256, num_layers=2, dropout=0.1)  # Time first, which spares it two copies.
    parameters = list(nn.ModuleList([embedding, lstm, head]).parameters())
    optimizer = torch.optim.Adam(parameters, lr=2e-3, fused=True)
    for step in range(1, STEPS + 1):
        batch = rows[torch.randint(len(rows), (BATCH,))].T
        logits = head(lstm(embedding(batch[:-1]))[0])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1, foreach=True)
        optimizer.step()
        if step % TIMED == 0:
            print(f"step {step} loss {loss.item()}", flush=True)


def whole_batches() -> bytes:
    """The manual, cut so that every batch is full."""
    text = b"".join(page.read_bytes() for page in sorted(HERE.parent.parent.glob("docs/*.md")))
    return text[: len(text) - len(text) % (BATCH * (CONTEXT + 1))]


def step_ms(command: list[object], env: dict[str, str]) -> float:
    """From the moments at which the program prints its steps."""
    words = [str(word) for word in command]
    with subprocess.Popen(words, env=os.environ | env, stdout=subprocess.PIPE, text=True) as child:
        moments = {int(line.split()[1]): time.perf_counter() for line in child.stdout or []}
    if child.returncode != 0:
        sys.exit(f"{' '.join(words)} failed")
    return 1e3 * (moments[STEPS] - moments[STEPS - TIMED]) / TIMED


def ours(program: Path, threads: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder) / "text.txt"
        text.write_bytes(whole_batches())
        env = {"LOCKSTEP_DEVICE": "cpu", "LOCKSTEP_THREADS": str(threads)}
        return step_ms([program, text, folder, STEPS], env)


def theirs(threads: int) -> float:
    env = TUNED_MALLOC | {"OMP_NUM_THREADS": str(threads)}
    return step_ms([sys.executable, __file__, "--pytorch-only"], env)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="has example_lstm")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pytorch-only", action="store_true", help="train PyTorch's side once")
    args = parser.parse_args()
    if args.pytorch_only:
        train_in_pytorch(whole_batches())
        return
    heading("Threads", "Lockstep, ms", "PyTorch, ms", "PyTorch over Lockstep")
    for threads in (1, 2):
        sides = partial(ours, args.bin / "example_lstm", threads), partial(theirs, threads)
        lockstep, pytorch = interleave(args.rounds, *sides)
        row(threads, middle(lockstep), middle(pytorch), ratio(pytorch, lockstep))


if __name__ == "__main__":
    main()

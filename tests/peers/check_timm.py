"""Compares `lockstep train resnet` and `predict` with timm, on timm's pretrained weights.

  logits    resnet18.a1_in1k and resnet50.a1_in1k, from picture files to logits
  steps     training steps with one BatchNorm group: the weights and the running statistics
  finetune  ResNet-18 on 2,000 Fashion-MNIST pictures, saved as JPEG and PNG files of mixed sizes

Needs timm, and fetches the two models through huggingface_hub. Exits with 1 if a check fails.
"""

import argparse
import csv
import gzip
import io
import json
import math
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

FINETUNE_SIZE, BATCH, RATE = 32, 32, 1e-3


def lockstep(args: argparse.Namespace, *words: object) -> str:
    command = [str(word) for word in (args.lockstep, *words, "--device", "cpu")]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def pretrained(name: str) -> str:
    return snapshot_download(f"timm/{name}", allow_patterns=["config.json", "model.safetensors"])


def write_fashion(source: Path, split: str, count: int, folder: Path) -> Path:
    images = gzip.decompress((source / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((source / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    random = np.random.default_rng(0)
    for i in range(count):
        picture = Image.frombytes("L", (28, 28), images[16 + 784 * i : 16 + 784 * (i + 1)])
        side = int(random.integers(28, 97))
        picture = picture.resize((side + int(random.integers(side // 8)), side))
        path = folder / str(labels[8 + i]) / f"{i:04}.{'jpg' if i % 2 else 'png'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.convert("RGB" if i % 3 else "L").save(path)
    return folder


def transform_of(model: Any, **changes: object) -> Any:
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model) | changes)


def report(what: str, value: float, limit: float) -> bool:
    print(f"{what}: {value:.3g} (limit {limit:g})", flush=True)
    return value <= limit


def check_logits(args: argparse.Namespace, work: Path) -> bool:
    """`predict` prints probabilities, which give the logits but for a constant."""
    folder = work / "colours"
    folder.mkdir()
    random = np.random.default_rng(0)
    for i, size in enumerate([(500, 375), (301, 640), (97, 120), (224, 224)]):
        blots = Image.fromarray(random.integers(0, 256, (9 + 20 * i, 12, 3), np.uint8))
        blots.resize(size).save(folder / f"{i}.{'png' if i % 2 else 'jpg'}")
    passed = True
    for name in ("resnet18.a1_in1k", "resnet50.a1_in1k"):
        model = timm.create_model(name, pretrained=True).eval()
        printed = lockstep(args, "predict", pretrained(name), "--data", folder, "--probabilities")
        rows = list(csv.reader(io.StringIO(printed)))[1:]
        ours = torch.tensor([[math.log(float(cell)) for cell in row[2:]] for row in rows])
        x = torch.stack([transform_of(model)(Image.open(row[0]).convert("RGB")) for row in rows])
        with torch.no_grad():
            theirs = model(x).log_softmax(1)
        passed &= report(f"{name}, logits differ by", (ours - theirs).abs().max().item(), 1e-4)
    return passed


def train(model: Any, optimizer: torch.optim.Optimizer, batches: Any, schedule: Any = None) -> None:
    model.train()
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        if schedule:
            schedule.step()


def compare_steps(
    args: argparse.Namespace, data: Path, steps: int, rate: float, *init: str
) -> bool:
    start, end = (data.with_name(f"{name}{steps}") for name in ("start", "end"))
    common = ("train", "resnet", "--data", data, "--image-size", 64, "--batch", 16, "--no-shuffle")
    # A step at the rate 0 makes a folder with a new head, from which both sides start.
    lockstep(args, *common, *init, "--lr", 0, "--steps", 1, "--out", start)
    lockstep(args, *common, "--init", start, "--lr", rate, "--steps", steps, "--out", end)
    # In f64, since PyTorch's own f32 strays from that by more than the limit.
    model = timm.create_model(f"local-dir:{start}", pretrained=True).double()
    loader = DataLoader(ImageFolder(data, transform_of(model)), 16)
    batches = ((x.double(), y) for x, y in islice(loader, steps))
    train(model, torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9), batches)

    def distance(folder: Path, endings: tuple[str, ...]) -> float:
        ours = load_file(folder / "model.safetensors")
        return max(
            ((ours[name] - value).abs() / (1 + value.abs())).max().item()
            for name, value in model.state_dict().items()
            if name.endswith(endings)
        )

    passed = True
    for kind, endings in (("weights", ("weight", "bias")), ("statistics", ("mean", "var"))):
        what = f"from {'timm' if init else 'scratch'}, the {kind} move by {distance(start, endings):.3g}"
        passed &= report(f"{what} up to step {steps}, and differ by", distance(end, endings), 1e-4)
    return passed


def check_steps(args: argparse.Namespace, work: Path) -> bool:
    """From timm's weights these steps are chaotic: after five, PyTorch's own f32 and f64 are 0.03
    apart. So only the first is compared there."""
    data = write_fashion(args.fashion, "train", 80, work / "few")
    passed = compare_steps(args, data, 5, RATE)
    return compare_steps(args, data, 1, RATE, "--init", pretrained("resnet18.a1_in1k")) and passed


def accuracy(model: Any, folder: Path, transform: Any) -> float:
    pictures = ImageFolder(folder, transform)
    model.eval()
    with torch.no_grad():
        right = sum((model(x).argmax(1) == y).sum().item() for x, y in DataLoader(pictures, 100))
    return 100 * right / len(pictures)


def check_finetune(args: argparse.Namespace, work: Path) -> bool:
    data = write_fashion(args.fashion, "train", 2000, work / "train")
    test = write_fashion(args.fashion, "t10k", 2000, work / "test")
    summary = lockstep(
        args, "train", "resnet", "--init", pretrained("resnet18.a1_in1k"), "--data", data,
        "--test-data", test, "--image-size", FINETUNE_SIZE, "--batch", BATCH, "--optimizer", "adamw",
        "--lr", RATE, "--schedule", "cosine", "--epochs", args.epochs, "--eval-every", 10**6,
        "--out", work / "tuned", "--json",
    )  # fmt: skip
    ours = 100 * json.loads(summary)["test_accuracy"]
    loaded = timm.create_model(f"local-dir:{work / 'tuned'}", pretrained=True)
    loaded.load_state_dict(load_file(work / "tuned/model.safetensors"), strict=True)
    transform = transform_of(loaded)
    passed = report(
        "loaded strictly in timm, points differ by",
        abs(accuracy(loaded, test, transform) - ours),
        0.11,
    )

    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    loader = DataLoader(ImageFolder(data, transform), BATCH, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
    for _ in range(args.epochs):
        train(model, optimizer, loader, schedule)
    theirs = accuracy(model, test, transform)
    what = f"fine-tuned to {ours:.2f}%, and PyTorch to {theirs:.2f}%; points apart"
    return report(what, abs(ours - theirs), 2) and passed


def main() -> None:
    checks = {"logits": check_logits, "steps": check_steps, "finetune": check_finetune}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("lockstep", type=Path, help="the program")
    parser.add_argument("--only", choices=list(checks))
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    with tempfile.TemporaryDirectory() as work:
        results = [checks[name](args, Path(work)) for name in checks if args.only in (None, name)]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()

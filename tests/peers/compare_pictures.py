"""Times decoding and resizing beside torchvision on one core, and an epoch on ten times the files.

torchvision is timed both ways: through Pillow, as ImageFolder does it, and with its own decoders and
its vectorized resizing of bytes. All sides go from a file's name to a normalized [3, 224, 224].
Build pictures_peer first: cmake --build build --target pictures_peer
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from compare import execute, heading, interleave, middle, ratio, row

# The ending, the size and the number of files.
KINDS = [("jpg", (500, 375), 200), ("png", (500, 375), 60), ("jpg", (4000, 3000), 4)]


def write_pictures(folder: Path, ending: str, size: tuple[int, int], count: int) -> Path:
    """Blots with grain, which compress about as photographs do. All but a few are hard links."""
    import numpy as np
    from PIL import Image

    random = np.random.default_rng(0)
    paths = [folder / str(i % 2) / f"{i}.{ending}" for i in range(count)]
    for i, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if i >= 4:
            os.link(paths[i % 4], path)
            continue
        blots = Image.fromarray(random.integers(0, 232, (30, 40, 3), np.uint8)).resize(size)
        grain = random.integers(0, 24, (size[1], size[0], 1), np.uint8)
        Image.fromarray(np.array(blots).clip(0, 231) + grain).save(path, quality=90)
    return folder


def torchvision_sides(augment: str) -> list[Callable[[str], Any]]:
    import torch
    from PIL import Image
    from torchvision.io import ImageReadMode, decode_image
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    cubic = v2.InterpolationMode.BICUBIC
    steps = [v2.Resize(235, cubic), v2.CenterCrop(224)]
    if augment == "crop":
        steps = [v2.RandomResizedCrop(224, interpolation=cubic), v2.RandomHorizontalFlip()]
    steps += [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    prepare = v2.Compose([*steps, v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), True)])
    return [
        lambda path: prepare(Image.open(path).convert("RGB")),
        lambda path: prepare(decode_image(path, ImageReadMode.RGB)),
    ]


def theirs(load: Callable[[str], Any], folder: Path) -> float:
    paths = [str(path) for path in sorted(folder.glob("*/*"))]
    load(paths[0])
    start = time.perf_counter()
    for path in paths:
        load(path)
    return 1e3 * (time.perf_counter() - start) / len(paths)


def ours(build: Path, folder: Path, augment: str) -> float:
    return float(execute([build / "bin/pictures_peer", folder, augment]).stdout)


def epoch(build: Path, folder: Path) -> tuple[float, float]:
    """Seconds, and the peak MiB, of a whole run. Its model is tiny, so that the pictures count."""
    words = [
        build / "bin/lockstep",
        "train",
        "cnn",
        "--data",
        folder,
        "--channels",
        2,
        "--width",
        8,
    ]
    words += ["--augment", "crop", "--device", "cpu", "--overwrite", "--out", f"{folder}.run"]
    quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
    start = time.perf_counter()
    child = os.posix_spawn(str(words[0]), list(map(str, words)), os.environ, file_actions=quiet)
    _, status, usage = os.wait4(child, 0)
    if status != 0:
        sys.exit(f"{' '.join(map(str, words))} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", type=Path, help="only write the two sets for the epochs there")
    args = parser.parse_args()
    counts = (2000, 20000)
    if args.write:
        for count in counts:
            write_pictures(args.write / str(count), "jpg", (160, 120), count)
        return
    with tempfile.TemporaryDirectory() as work:
        # A child's peak memory starts at its parent's, so this process stays small until then.
        execute([sys.executable, __file__, "--write", work])
        sets = [partial(epoch, args.build, Path(work) / str(count)) for count in counts]
        heading("Pictures", "Seconds", "Peak MiB")
        for count, results in zip(counts, interleave(args.rounds, *sets), strict=True):
            row(count, *(middle(list(values)) for values in zip(*results, strict=True)))

        heading("Files", "Augment", "Lockstep, ms", "Pillow over it", "torchvision.io over it")
        for ending, size, count in KINDS:
            name = f"{ending} {size[0]}x{size[1]}"
            folder = write_pictures(Path(work) / name, ending, size, count)
            for augment in ("none", "crop"):
                sides = [partial(theirs, load, folder) for load in torchvision_sides(augment)]
                own, *peers = interleave(
                    args.rounds, partial(ours, args.build, folder, augment), *sides
                )
                row(name, augment, middle(own), *(ratio(peer, own) for peer in peers))


if __name__ == "__main__":
    main()

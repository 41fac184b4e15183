"""Times the CPU step of this build beside another's, such as the last release, for each variant."""

import argparse
from functools import partial
from pathlib import Path

from compare import Result, column, heading, interleave, middle, ratio, row, run


def step(program: Path, model: str, variant: str, seconds: float) -> Result:
    command = [program, "bench", "step", model, "--device", "cpu", "--nproc", 1, "--threads", 1]
    return run([*command, "--seconds", seconds], {"LOCKSTEP_ISA": variant})[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the folder that has the other lockstep")
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="has lockstep")
    parser.add_argument("--variants", nargs="+", default=["avx2", "avx512"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.7)
    args = parser.parse_args()
    heading("Variant", "Model", "This, ms", "The other, ms", "This over the other")
    for variant in args.variants:
        for model in ("mlp", "cnn", "gpt"):
            sides = [
                partial(step, folder / "lockstep", model, variant, args.seconds)
                for folder in (args.bin, args.other)
            ]
            this, other = map(column, interleave(args.rounds, *sides))
            row(variant, model, middle(this), middle(other), ratio(this, other))


if __name__ == "__main__":
    main()

"""Compares `lockstep train mlp --epochs auto` with scikit-learn's MLP on its five small tables.

Each of five splits keeps a fifth of the rows from both. scikit-learn trains on all the others,
standardized; Lockstep gets them as a CSV file, and holds some out again to find when to stop.
The score is accuracy, or R² for diabetes. Exits with 1 if Lockstep's mean is over 0.02 lower.

    python tests/peers/compare_tables.py build/release/bin/lockstep [TABLE...] [-- TRAIN FLAGS]
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.preprocessing import StandardScaler

TABLES = ["iris", "wine", "breast_cancer", "digits", "diabetes"]
SPLITS = 5
MARGIN = 0.02
# The default of 200 epochs leaves the regressor far from a target that is not standardized.
EPOCHS = 2000


def write_table(path: Path, x: Any, y: Any) -> None:
    names = [f"x{column}" for column in range(x.shape[1])] + ["y"]
    np.savetxt(path, np.column_stack([x, y]), "%.10g", ",", header=",".join(names), comments="")


def by_lockstep(command: str, flags: list[str], split: list[Any], seed: int) -> Any:
    x, x_test, y, y_test = split
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_table(folder / "train.csv", x, y)
        write_table(folder / "test.csv", x_test, y_test)
        train = ["train", "mlp", "--data", "train.csv", "--target", "y", "--epochs", "auto"]
        train += ["--seed", str(seed), "--out", "run", *flags]
        for words in (train, ["predict", "run", "--data", "test.csv"]):
            done = subprocess.run(
                [command, *words], check=False, cwd=folder, capture_output=True, text=True
            )
            if done.returncode != 0:
                sys.exit(done.stderr)
    return np.array(done.stdout.split()[1:], dtype=float)


def by_scikit_learn(split: list[Any], seed: int, regression: bool) -> Any:
    x, x_test, y, _ = split
    scaler = StandardScaler().fit(x)
    model = (MLPRegressor if regression else MLPClassifier)(max_iter=EPOCHS, random_state=seed)
    return model.fit(scaler.transform(x), y).predict(scaler.transform(x_test))


def main() -> int:
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    if end == 0:
        sys.exit(__doc__)
    command, tables, flags = str(Path(words[0]).resolve()), words[1:end], words[end + 1 :]
    warnings.simplefilter("ignore", ConvergenceWarning)

    behind = False
    print(f"{'table':14} lockstep  scikit-learn  difference")
    for table in tables or TABLES:
        x, y = getattr(datasets, f"load_{table}")(return_X_y=True)
        regression = table == "diabetes"
        score = r2_score if regression else accuracy_score
        scores = []
        for seed in range(SPLITS):
            classes = None if regression else y
            split = train_test_split(x, y, test_size=0.2, random_state=seed, stratify=classes)
            answers = (
                by_lockstep(command, flags, split, seed),
                by_scikit_learn(split, seed, regression),
            )
            scores.append([score(split[3], answer) for answer in answers])
        ours, theirs = np.mean(scores, axis=0)
        print(f"{table:14} {ours:8.3f} {theirs:13.3f} {ours - theirs:+11.3f}", flush=True)
        behind |= ours < theirs - MARGIN
    return int(behind)


if __name__ == "__main__":
    sys.exit(main())

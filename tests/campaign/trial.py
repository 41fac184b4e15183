"""What a trial is given, what it finds, and the checks on its files."""

import dataclasses
import json
import os
import random
import re
import struct
import zlib
from pathlib import Path

from processes import Job
from workloads import Workload

CHECKPOINT, MODEL, METRICS = "checkpoint.safetensors", "model.safetensors", "metrics.jsonl"
# A job that lasts longer than this, beyond its own time limits, has hung.
HANG_SECONDS = 60


def checkpoint_step(path):
    """The step of a whole checkpoint, 0 if there is none, or None if it is damaged."""
    if not path.exists():
        return 0
    data = path.read_bytes()
    try:
        start = 8 + struct.unpack("<Q", data[:8])[0]
        header = json.loads(data[8:start])
        metadata, crc = header.pop("__metadata__"), 0
        checksum = metadata.pop("checksum")
    except (struct.error, ValueError, KeyError):
        return None
    for key, value in sorted(metadata.items()):
        crc = zlib.crc32(f"{key}={value}\n".encode(), crc)
    for name, entry in sorted(header.items()):
        first, end = entry["data_offsets"]
        crc = zlib.crc32(f"{name}={entry['dtype'].lower()}{entry['shape']}\n".encode(), crc)
        crc = zlib.crc32(data[start + first : start + end], crc)
    return int(metadata["step"]) if checksum == f"crc32:{crc:08x}" else None


def read(path):
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


@dataclasses.dataclass
class Trial:
    kind: str
    rng: random.Random
    lockstep: str
    load: Workload
    folder: Path
    timeout: float
    faults: list[str] = dataclasses.field(default_factory=list)
    findings: list[tuple[str, str]] = dataclasses.field(default_factory=list)

    @property
    def out(self):
        return self.folder / "out"

    def note(self, what, detail=""):
        self.findings.append((what, detail))

    def is_being_written(self, name):
        return self.out.exists() and any(
            entry.startswith(name + ".") for entry in os.listdir(self.out)
        )

    def new_job(self, name, progress):
        variables = {
            "LOCKSTEP_RENDEZVOUS_TIMEOUT": str(self.timeout + 1),
            "LOCKSTEP_PROGRESS": progress,
            "LOCKSTEP_TOKEN": self.folder.name + str(self.rng.getrandbits(64)),
        }
        return Job(
            self.folder, self.folder / f"{name}.log", variables, HANG_SECONDS + 10 * self.timeout
        )

    def compare_with_unbroken(self):
        for name in (MODEL, CHECKPOINT, METRICS):
            if read(self.out / name) != read(self.load.reference / name):
                self.note(f"{name} differs")
        steps = re.findall(rb'(?m)^\{"step": (\d+),', read(self.out / METRICS))
        if list(map(int, steps)) != list(range(1, self.load.steps + 1)):
            self.note("a step's line is missing or repeated", f"{len(steps)} of {self.load.steps}")

    def inspect_files(self):
        self.compare_with_unbroken()
        litter = [*self.out.glob("*.safetensors.*"), *self.out.glob("*.json*.*")]
        litter += self.folder.glob("out.*")
        litter += [path for path in (self.folder / "tmp").rglob("*") if not path.is_dir()]
        if litter:
            self.note("files left behind", " ".join(path.name for path in litter))
        for log in self.folder.glob("*.log"):
            if re.search(rb"(?:WARNING|ERROR): \w+Sanitizer: (?!SEGV|ABRT)", log.read_bytes()):
                self.note("a sanitizer's report", log.name)

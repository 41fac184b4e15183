#!/usr/bin/env python3
"""A seeded fault campaign: see docs/fault-campaign.md. Linux, standard library only.

Each trial breaks one --exact run, whose files must end up equal to those of an unbroken one-rank
run. The seed decides the faults, and the machine their exact instant. Signals go only to processes
that the campaign started. The exit code is 1 if there is any finding.
"""

import argparse
import collections
import concurrent.futures
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import regroups
import restarts
import workloads
from trial import Trial

KINDS = {"restart": restarts.run, "elastic": regroups.run}


def run_trial(args, loads, number):
    rng = random.Random(f"{args.seed}/{number}")
    kind = rng.choice(sorted(KINDS))
    trial = Trial(
        kind=args.kind or kind,
        rng=rng,
        lockstep=args.lockstep,
        load=rng.choice(loads),
        folder=args.work / f"trial{number}",
        timeout=args.timeout,
    )
    shutil.rmtree(trial.folder, ignore_errors=True)
    (trial.folder / "tmp").mkdir(parents=True)
    KINDS[trial.kind](trial)
    trial.inspect_files()
    if not trial.findings:
        shutil.rmtree(trial.folder)
    return number, trial


def run_trials(args, loads):
    """Yields each trial as it ends. A process for each, since they poll."""
    numbers = range(args.count) if args.only is None else [args.only]
    with concurrent.futures.ProcessPoolExecutor(args.jobs) as pool:
        futures = [pool.submit(run_trial, args, loads, number) for number in numbers]
        try:
            for future in concurrent.futures.as_completed(futures):
                yield future.result()
        finally:
            pool.shutdown(cancel_futures=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path, help="the folder that holds lockstep")
    parser.add_argument("seed", type=int)
    parser.add_argument("count", type=int, help="the number of trials")
    parser.add_argument("--jobs", type=int, default=3, help="trials at a time")
    parser.add_argument("--kind", choices=sorted(KINDS), help="make every trial of this kind")
    parser.add_argument("--only", type=int, metavar="TRIAL", help="run just this one")
    parser.add_argument("--timeout", type=float, default=2, help="the jobs' own, in seconds")
    parser.add_argument("--work", type=Path, help="where failed trials are kept")
    args = parser.parse_args()
    args.lockstep = str((args.bin / "lockstep").resolve())
    return args


def main():
    args = parse_arguments()
    is_scratch = args.work is None
    args.work = (args.work or Path(tempfile.mkdtemp(prefix="campaign-"))).resolve()
    args.work.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()
    loads = workloads.prepare(args.lockstep, args.work)

    kinds, faults, findings = (collections.Counter() for _ in range(3))
    failed = 0
    for number, trial in run_trials(args, loads):
        kinds[trial.kind] += 1
        faults.update(f"{trial.kind} {fault}" for fault in trial.faults)
        failed += bool(trial.findings)
        for what, detail in trial.findings:
            findings[what] += 1
            print(f"trial {number} ({trial.kind}, {trial.load.name}): {what}: {detail}", flush=True)

    print(f"seed {args.seed}: {dict(kinds)} in {time.monotonic() - began:.0f} s")
    print(f"{faults.total()} faults and joins:", dict(sorted(faults.items())))
    print("findings:", f"{dict(findings)}, with logs in {args.work}" if findings else "none")
    print(f"{kinds.total() - failed} passed, {failed} failed")
    if is_scratch and not findings:
        shutil.rmtree(args.work)
    return bool(findings)


if __name__ == "__main__":
    sys.exit(main())

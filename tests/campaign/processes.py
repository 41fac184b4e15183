"""Starting, finding and signalling the processes of one job."""

import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

POLL_SECONDS = 0.002


def session_of(pid):
    """None unless the process is alive."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as status:
            fields = status.read(512).rpartition(b")")[2].split()
    except OSError:
        return None
    return None if not fields or fields[0] in b"ZX" else int(fields[3])


def default_signals():
    """A campaign that runs in the background or under nohup inherits some as ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Job:
    """Each top process has a session of its own, which tells what belongs to the job."""

    def __init__(self, folder, log, variables, seconds):
        self.folder, self.log, self.tops = folder, log, []
        self.deadline = time.monotonic() + seconds
        kept = {k: v for k, v in os.environ.items() if k == "PATH" or k.endswith("SAN_OPTIONS")}
        self.variables = kept | {"TMPDIR": str(folder / "tmp")} | variables
        # Bound but not listening: rank 0 can take the port, and nobody else is given it.
        self.port = socket.socket()
        self.port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.port.bind(("127.0.0.1", 0))
        self.remark("variables:", variables)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.members():
            self.send(pid, "KILL")
        for top in self.tops:
            top.wait()
        self.port.close()

    def remark(self, *words):
        with open(self.log, "a") as log:
            print("#", *words, file=log)

    def output(self):
        return re.sub(r"(?m)^# .*\n", "", self.log.read_text(errors="replace"))

    def start(self, command, variables=None, log=None):
        with open(log or self.log, "a") as output:
            top = subprocess.Popen(
                command,
                env=self.variables | (variables or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.folder,
                start_new_session=True,
                preexec_fn=default_signals,  # noqa: PLW1509 - a trial has no threads.
            )
        self.tops.append(top)
        self.remark("pid", top.pid, "is", *command)
        return top

    def start_ranks(self, launcher, ranks, train, run_flags=()):
        """By "hand", with "nproc", or else through lockstep run."""
        self.by_hand = launcher == "hand"
        if self.by_hand:
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self.port.getsockname()[1])}
            for rank in range(ranks):
                self.start(train, meeting | {"RANK": str(rank), "WORLD_SIZE": str(ranks)})
        elif launcher == "nproc":
            self.start([*train, "--nproc", str(ranks)])
        else:
            self.start([train[0], "run", "--nproc", str(ranks), *run_flags, *train])

    def rank_pids(self):
        if self.by_hand:
            return {rank: top.pid for rank, top in enumerate(self.tops) if top.poll() is None}
        pids, top = {}, self.tops[0].pid
        try:
            children = Path(f"/proc/{top}/task/{top}/children").read_text().split()
        except OSError:  # Some kernels lack that file.
            children = self.members()
        for pid in map(int, children):
            try:
                variables = Path(f"/proc/{pid}/environ").read_bytes()
            except OSError:
                continue
            if rank := re.search(rb"(?:^|\0)RANK=(\d+)", variables):
                pids[int(rank[1])] = pid
        return pids

    def owns(self, pid):
        return session_of(pid) in {top.pid for top in self.tops}

    def members(self):
        sessions = {top.pid for top in self.tops}
        pids = map(int, filter(str.isdigit, os.listdir("/proc")))
        return [pid for pid in pids if session_of(pid) in sessions]

    def send(self, pid, name):
        """Whether the process was there to get the signal."""
        try:
            if not self.owns(pid):
                return False
            os.kill(pid, getattr(signal, "SIG" + name))
        except ProcessLookupError:
            return False
        return True

    def running(self, apart_from=()):
        return [top for top in self.tops if top.poll() is None and top.pid not in apart_from]

    def wait_until(self, condition, seconds=None, pause=POLL_SECONDS):
        """False if the job ends first, or the time does."""
        end = self.deadline if seconds is None else min(self.deadline, time.monotonic() + seconds)
        while not condition():
            if not self.running() or time.monotonic() > end:
                return bool(condition())
            time.sleep(pause)
        return True

    def wait_for_end(self, frozen=()):
        """What is wrong with how it ends, if anything. No launcher clears `frozen` tops away."""
        if not self.wait_until(lambda: not self.running(frozen), pause=0.02):
            return "hang"
        end = time.monotonic() + 5
        while set(self.members()) - {top.pid for top in self.running()}:
            if time.monotonic() > end:
                return "processes left behind"
            time.sleep(0.02)
        return None

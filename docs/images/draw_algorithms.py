"""Draws the pictures of docs/algorithms.md, from the sends that real ranks trace."""

import argparse
import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

PICTURES = [("direct", 6), ("ring", 6), ("halving-doubling", 6), ("bcube", 6), ("bcube", 9)]
LEFT, TOP, ROW, WIDTH = 64, 34, 30, 760
SUMMED, COPIED, INK = "#2f62c9", "#1c8a78", "#1c2330"


@dataclass
class Message:
    hop: int
    source: int
    target: int
    share: float
    is_summed: bool


def trace_messages(toy_ddp: Path, algorithm: str, ranks: int) -> list[Message]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--nproc", str(ranks), "--algorithm", algorithm, "--steps", "1", "--device", "cpu"]
        subprocess.run([toy_ddp, *flags, "--trace", folder], check=True, capture_output=True)
        events = json.loads((Path(folder) / "trace.json").read_text())["traceEvents"]
    events = [event for event in events if event["ph"] == "X" and event["args"]["step"] == 1]
    call = next(event["args"] for event in events if event["name"] == "all_reduce")
    own = [event for event in events if event["args"].get("sequence") == call["sequence"]]
    last_sum = max(event["args"]["round"] for event in own if event["args"].get("additions"))
    messages = [
        Message(
            hop=event["args"]["round"],
            source=event["args"]["peer"],
            target=event["pid"],
            share=event["args"]["bytes"] / call["bytes"],
            is_summed=event["args"]["round"] <= last_sum,
        )
        for event in own
        if event["cat"] == "receive"
    ]
    return sorted(messages, key=lambda message: (message.hop, message.source, message.target))


def draw(messages: list[Message], ranks: int) -> str:
    hops = messages[-1].hop + 1
    column = min(400, (WIDTH - LEFT - 16) // hops)
    width, height = LEFT + hops * column + 16, TOP + ranks * ROW - 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}">',
        f'<g font-family="sans-serif" font-size="13" fill="{INK}">',
        f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>',
    ]
    for hop in range(hops):
        middle = LEFT + hop * column + column // 2
        parts.append(f'<text x="{middle}" y="18" text-anchor="middle">hop {hop + 1}</text>')
    for message in messages:
        parts.append(
            f'<path d="M{LEFT + message.hop * column} {TOP + message.source * ROW}'
            f'l{column} {(message.target - message.source) * ROW}" opacity=".7" '
            f'stroke="{SUMMED if message.is_summed else COPIED}" '
            f'stroke-width="{7 * message.share:.1f}"/>'
        )
    for rank in range(ranks):
        y = TOP + rank * ROW
        dots = (f'<circle cx="{LEFT + i * column}" cy="{y}" r="4"/>' for i in range(hops + 1))
        parts.append(f'<text x="8" y="{y + 4}">rank {rank}</text>{"".join(dots)}')
    return "\n".join([*parts, "</g></svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="holds toy_ddp")
    toy_ddp = parser.parse_args().bin / "toy_ddp"
    for algorithm, ranks in PICTURES:
        picture = draw(trace_messages(toy_ddp, algorithm, ranks), ranks)
        (Path(__file__).parent / f"{algorithm}-{ranks}.svg").write_text(picture)


if __name__ == "__main__":
    main()

"""Samples a second of whole calls of `certify`, beside PyTorch and ONNX Runtime at their best.

Each network is one piece of work, in which its contenders take turns. Their figures are added to a
file as they arrive, and the tables are printed from the latest piece of each network in that file.
Compiled code is kept, so `--rounds 0` does the slow part beforehand. It needs the `benchmarks`
extra, and no download.
"""

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import timing
from benchmarks.speed import torch_rivals
from benchmarks.speed.contenders import HALF, PEERS, Field
from benchmarks.speed.networks import CASES, ON_GPU

Rates = dict[str, np.ndarray]  # Samples a second of each contender, in each round.
_TYPES = ["float32", "bfloat16", "float16", "int8"]
_TITLES = {
    "loop": "PyTorch loop",
    "compiled": "`torch.compile`",
    "frozen": "`torch.compile`, frozen",
    "frozen-half": f"`torch.compile`, frozen, {HALF}",
    "onnx": "ONNX Runtime",
    "onnx-int8": "ONNX Runtime, int8",
}


def usual_contenders(name: str) -> list[str]:
    if CASES[name].ours is None:
        types = [HALF] if name == "torch-resnet50" else ["float32", HALF]
        return [*types, "loop", "frozen-half"]
    if ON_GPU:
        return ["float32", "compiled", "float16", "bfloat16", "frozen-half"]
    ours = ["float32", "float32/jit", "int8", "int8/jit"]
    if CASES[name].shape[0] == 224:  # A piece should take under five minutes on two cores.
        return [*ours, "compiled", "frozen-half", "onnx", "onnx-int8"]
    return [*ours, "bfloat16", *PEERS]


def measure(name: str, contenders: Sequence[str], rounds: int, votes: bool) -> Iterator[dict]:
    """Yields each figure as it arrives. A contender that fails is reported, and left out."""
    field = Field(name)
    samples = field.case.size.samples - field.selection
    runs = {}
    for contender in contenders:
        try:
            entry = field.entry(contender)
            # Ours compile for the size of the call, and a peer only for its batch.
            entry.run(1 if contender in PEERS else samples)
            if votes and entry.votes is not None:
                yield {"contender": contender, "votes": _nonzero(entry.votes()[0])}
            runs[contender] = entry.run
        except Exception as error:
            yield {"contender": contender, "error": f"{type(error).__name__}: {error}"[:500]}
    for _ in range(rounds):
        for contender, run in runs.items():
            # A peer has no cost for each call, so a shorter run shows its speed.
            length = samples // 4 if contender in PEERS and field.is_large else samples
            yield {"contender": contender, "rate": round(timing.rate(run, length), 2)}


def _nonzero(counts: np.ndarray) -> dict[int, int]:
    return {int(label): int(counts[label]) for label in np.flatnonzero(counts)}


def print_results(path: Path) -> None:
    """Only figures of one piece are compared, since only those were interleaved."""
    records = [json.loads(line) for line in path.read_text().splitlines()]
    latest = {each["network"]: each["piece"] for each in records if "rate" in each}
    pieces = {
        CASES[name].title: [each for each in records if each["piece"] == latest[name]]
        for name in CASES
        if name in latest
    }
    if not pieces:
        return
    rates = {title: _rates_in(piece) for title, piece in pieces.items()}
    timing.print_hardware()

    names = dict.fromkeys(name for found in rates.values() for name in found)
    rows = []
    for name in sorted(names, key=lambda name: PEERS.index(name) if name in PEERS else -1):
        cells = (_median(found[name]) if name in found else "" for found in rates.values())
        rows.append([_TITLES.get(name, f"smoothjax, {name}"), *cells])
    timing.print_table(["Samples a second", *rates], rows)

    ratios = {title: dict(_ratios(found)) for title, found in rates.items()}
    _print_columns("Times as fast", ratios)
    changed = {title: dict(_changed_votes(piece)) for title, piece in pieces.items()}
    _print_columns("Share of the votes that must have changed from float32", changed)


def _rates_in(piece: Sequence[dict[str, Any]]) -> Rates:
    """Of the whole rounds, since a piece may have been cut short."""
    rates: dict[str, list[float]] = {}
    for record in piece:
        if "rate" in record:
            rates.setdefault(record["contender"], []).append(record["rate"])
    rounds = min(map(len, rates.values()))
    return {name: np.array(found[:rounds]) for name, found in rates.items()}


def _median(rates: np.ndarray) -> str:
    median = np.median(rates)
    return f"{median:,.0f}" if median >= 100 else f"{median:.1f}"


def _ratios(rates: Rates) -> Iterator[tuple[str, str]]:
    """Each is taken round by round."""

    def fastest(names: Sequence[str]) -> str | None:
        timed = [name for name in names if name in rates]
        return max(timed, key=lambda name: np.median(rates[name]), default=None)

    best = fastest(_TYPES)
    pairs = {
        "int8, against float32": ("int8", "float32"),
        "int8, against `torch.compile`": ("int8", "compiled"),
        "float32, against `torch.compile`": ("float32", "compiled"),
        "float32, against the PyTorch loop": ("float32", "loop"),
        "The best type, against `torch.compile`": (best, "compiled"),
        "The best type, against the PyTorch loop": (best, "loop"),
        "The best type, against the best peer": (best, fastest(PEERS)),
    }
    for name in rates:
        dtype, _, way = name.partition("/")
        if way:
            pairs[f"{name}, against {dtype}"] = (name, dtype)
    for title, (ours, other) in pairs.items():
        if ours in rates and other in rates:
            yield title, timing.spread(rates[ours] / rates[other])


def _changed_votes(piece: Sequence[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """The noise is the same, so the counts differ only by rounding or by a fault."""
    votes = {record["contender"]: record["votes"] for record in piece if "votes" in record}
    usual = votes.pop("float32", None)
    if usual is None or len(usual) == 1:  # Unanimous votes would agree whatever went wrong.
        return
    for name, found in votes.items():
        lost = sum(max(count - found.get(label, 0), 0) for label, count in usual.items())
        yield name, f"{lost / sum(usual.values()):.2%}"


def _print_columns(corner: str, columns: dict[str, dict[str, str]]) -> None:
    titles = dict.fromkeys(title for column in columns.values() for title in column)
    rows = [[title, *(column.get(title, "") for column in columns.values())] for title in titles]
    if rows:
        timing.print_table([corner, *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", help=f"of {', '.join(CASES)}. None only prints")
    parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="see `contenders.Field`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--votes", action="store_true", help="also compare the votes")
    parser.add_argument("--results", type=Path, default=Path("speed.jsonl"))
    options = parser.parse_args()
    if unknown := set(options.networks) - CASES.keys():
        parser.error(f"the networks are {', '.join(CASES)}, and not {', '.join(unknown)}")
    if (torch_rivals.DEVICE == "cuda") != ON_GPU:
        parser.error("only one of JAX and PyTorch sees a GPU, so the comparison would be unfair")

    failed = False
    with options.results.open("a", buffering=1) as file:
        for name in options.networks:
            piece = {"network": name, "piece": time.time_ns()}
            contenders = options.only or usual_contenders(name)
            for figure in measure(name, contenders, options.rounds, options.votes):
                file.write(json.dumps(piece | figure) + "\n")
                print(name, *figure.values(), flush=True)
                failed |= "error" in figure
    print()
    if options.rounds:
        print_results(options.results)
    if failed:
        raise SystemExit("A contender failed.")

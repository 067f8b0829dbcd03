"""The time to an answer for a strong model on CIFAR-10, beside a compiled PyTorch loop.

The model is the ensemble of the two networks in `cifar10-0.5`. Its true figures are kept in a log.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
import torch

import smoothjax as sj
from benchmarks import timing, torch_models
from benchmarks.speed import torch_rivals
from benchmarks.training.shipped import KEY, without_stopping

NOISE, SAMPLES, EVERY = sj.Gaussian(0.5), 100_000, 20
RADII = 0.25 * np.arange(8)
QUESTIONS = {
    "The ACR, each radius to 0.05 sigma": sj.StopWithin(0.05 * NOISE.sigma),
    "The ACR, each radius to 0.1 sigma": sj.StopWithin(0.1 * NOISE.sigma),
    "A table in steps of 0.25": sj.StopAtRadii(RADII),
}


def best_peer(ensemble: sj.Cascade, seconds: float) -> timing.Contender:
    """The compiled loop, in the type and at the batch size that suit it best."""
    peers = {}
    for dtype in (torch.float32, torch.bfloat16):
        twin = torch_models.Ensemble([dict(model.settings) for model in ensemble.models], dtype)
        for batch in (256, 1024):
            torch.compiler.reset()
            peer = torch_rivals.plain_loop(twin, (3, 32, 32), batch, compiled=True)
            n = int(seconds * max(timing.rate(peer, 2048) for _ in range(3)))
            peers[timing.rate(peer, n)] = peer, f"{dtype}, batches of {batch}"
    peer, name = peers[max(peers)]
    print(f"PyTorch is fastest with {name}.")
    peer(2048)
    return peer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10-dir", help="a folder with CIFAR-10; by default it is fetched")
    parser.add_argument("--results", type=Path, default=Path("results"), help="for the log")
    parser.add_argument("--dtype", default="bfloat16", help="of our networks")
    options = parser.parse_args()
    options.results.mkdir(exist_ok=True)
    test = sj.datasets.cifar10(folder=options.cifar10_dir).test
    cascade = sj.models.pretrained("cifar10-0.5", dtype=options.dtype).model
    ensemble = sj.Cascade(cascade.models, [np.inf], average=True)
    log = options.results / f"ensemble-{options.dtype}.tsv"
    true = without_stopping(ensemble, test, NOISE, EVERY, log)
    acr, table = true.average_radius(), 100 * true.certified_accuracy(RADII)
    print(f"The ensemble has an ACR of {acr:.4f}, and a table of {table.round(1)}.", flush=True)

    def on_four_images(n: int) -> int:
        sizes = {"num_samples": n // 4, "share_noise": True}
        jax.block_until_ready(sj.certify(KEY, ensemble, test.inputs[:4], NOISE, **sizes))
        return n + 400

    on_four_images(SAMPLES)
    each = {"peer": best_peer(ensemble, 1), "ensemble": on_four_images}
    rows, before = [], timing.interleave(each, SAMPLES, 1)
    for question, stop in QUESTIONS.items():
        start = time.perf_counter()
        run = sj.certify_dataset(
            KEY, cascade, *test, NOISE, every=EVERY, stop=stop, share_noise=True, progress=False
        )
        seconds, after = time.perf_counter() - start, timing.interleave(each, SAMPLES, 1)
        peer, ours = (np.mean([before[name], after[name]]) for name in each)
        planned, before = len(run) * (SAMPLES + 100), after
        gains = [planned / peer / seconds, ours / peer, planned / np.sum(run.num_samples + 100)]
        if isinstance(stop, sj.StopWithin):
            lost = f"{1 - run.average_radius() / acr:.1%}"
        else:
            lost = f"{100 * run.certified_accuracy(RADII) - table} points"
        gains.append(gains[0] / gains[1] / gains[2])
        times = f"{seconds:.0f}", f"{planned / peer:.0f}"
        rows.append([question, lost, *times, *(f"{gain:.1f}" for gain in gains)])
        print(f"{question}: {run.stage_shares[1]:.1%} of the rows were passed on.", flush=True)
    timing.print_hardware()
    header = ["Question", "Lost", "Seconds", "In PyTorch", "Sooner", "Rows", "Stopping", "Cascade"]
    timing.print_table(header, rows)


if __name__ == "__main__":
    main()

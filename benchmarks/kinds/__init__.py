"""A demonstration on real data of each kind of certificate besides the l2 radius."""

import argparse
import time
from pathlib import Path
from typing import Any

import jax
from flax import nnx

import smoothjax as sj

KEY = jax.random.key(1)  # Training never sees it.


def trained(path: Path, network: nnx.Module, data: Any, noise: sj.Noise, **options: Any) -> Any:
    """Trains the network, unless the file holds its weights already."""
    if not path.exists():
        start = time.process_time()
        sj.models.save(path, sj.fit(jax.random.key(0), network, *data, noise, **options), noise)
        print(f"Training took {(time.process_time() - start) / 60:.1f} core-minutes.\n")
    return sj.models.load(path, model=network).model


def parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--results", type=Path, default=Path("results"), help="finished parts are kept here"
    )
    return parser

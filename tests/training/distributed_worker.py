"""One of the two processes of `test_two_processes`. Its working folder is its own disk."""

import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def main(port, rank):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_disable_most_optimizations", True)
    # With code from a cache on the disk, JAX 0.12.1 can hang in a sum between CPU processes.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    from tests.training.helpers import interrupt
    from tests.training.sharded import CONTEXT, Net, X, Y, counts, fit, split

    mesh = Mesh(np.array(jax.devices()), "model")
    for name, change in {
        "inputs": {"x": X + (np.nan if rank else 0)},
        "labels": {"y": Y ^ rank},
        "context": {"context": CONTEXT + rank},
        "key": {"key": jax.random.key(rank)},
        "epochs": {"epochs": 2 + rank},
    }.items():
        with pytest.raises(ValueError, match=f"processes differ in `{name}`\\."):
            fit(Net(), mesh=mesh, **change)

    def spy(name):
        return mock.patch.object(multihost_utils, name, wraps=getattr(multihost_utils, name))

    rows = jax.make_array_from_callback(
        X.shape, NamedSharding(mesh, PartitionSpec("model")), X.__getitem__
    )
    with spy("assert_equal") as compared, spy("process_allgather") as gathered:
        whole = fit(Net(), x=rows, mesh=mesh)
    # In eight steps, the sharded inputs are gathered once, and so are the digests.
    assert (compared.call_count, gathered.call_count) == (0, 2)

    epochs = []
    with pytest.raises(KeyboardInterrupt):
        fit(split(Net(), mesh), state_path="state", on_epoch=interrupt)
    with pytest.raises(ValueError, match=r"cannot be resumed.*context"):
        fit(split(Net(), mesh), state_path="state", context=CONTEXT + 1)
    with jax.set_mesh(mesh):
        start, path = split(Net(), mesh), None if rank else "state"
        sharded = fit(start, state_path=path, on_epoch=lambda _, m: epochs.append(m["epoch"]))
    assert epochs == [2] and sharded.first.kernel[...].addressable_data(0).shape == (4, 4)
    Path("file").touch()
    with pytest.raises(OSError, match="Cannot write"):
        fit(Net(), mesh=mesh, state_path="file/state")

    gathered = multihost_utils.process_allgather(sharded.first.kernel[...], tiled=True)
    votes = [counts(whole), counts(whole, mesh=mesh), counts(sharded)]
    np.savez("result.npz", kernels=[whole.first.kernel[...], gathered], votes=votes)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))

"""One of the two processes of `test_two_processes`."""

import json
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import smoothjax as sj


def main(port, rank, log):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(
        address,
        2,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        partition_index=rank,
    )
    # These make arrays, which JAX allows only once the processes have met.
    from tests.helpers import KEY
    from tests.sampling.helpers import HEAD, HIDDEN, X, model, network, votes

    mesh = Mesh(jax.devices(), "devices")  # The processes count as two GPU hosts would.
    options = {"num_samples": 1003, "stop": sj.StopWithin(0.05), "mesh": mesh}

    def run(sigma):
        labels = np.array([1, 1, 1, 1, 0])
        return sj.certify_dataset(
            KEY,
            model,
            X,
            labels,
            sj.Gaussian(sigma),
            path=log,
            chunk_size=2,
            progress=False,
            **options,
        )

    cert = sj.certify(KEY, model, X[:2], sj.Gaussian(0.25), **options)
    result = {"certify": cert.count.tolist()}
    run(0.25)
    if rank == 0:
        log.write_text(log.read_text()[:-60])
    result["resumed"] = run(0.25).count.tolist()
    try:
        run(0.5)
    except ValueError as error:
        result["refused"] = "noise" in str(error)
    sharding = NamedSharding(mesh, PartitionSpec(None, "devices"))
    head = jax.make_array_from_callback(HEAD.shape, sharding, np.asarray(HEAD).__getitem__)
    gather = multihost_utils.process_allgather  # `assert_equal` calls it too.
    with mock.patch.object(multihost_utils, "process_allgather", wraps=gather) as exchange:
        result["split weights"] = votes(lambda x: network(HIDDEN, head, x), batch_size=4).tolist()
    result["exchanges"] = exchange.call_count
    try:
        sj.certify(jax.random.key(rank), model, X[:2], sj.Gaussian(0.25), **options)
    except ValueError as error:
        result["other key"] = "differ in `key`." in str(error)
    print("RESULT", json.dumps(result))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))

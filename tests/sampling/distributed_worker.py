"""One of the two processes of `test_two_processes`."""

import json
import sys
from pathlib import Path

import jax
import numpy as np

import smoothjax as sj


def main(port, rank, log):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    from tests.sampling.test_sharding import KEY, X, model

    mesh = jax.make_mesh((4,), ("devices",))
    options = {"num_samples": 1003, "stop": sj.StopWithin(0.05), "mesh": mesh}

    def run(sigma):
        labels = np.ones(5, int)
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

    cert = sj.certify(KEY, model, X[:2], sj.Gaussian(0.25), **options)  # Compiled like a chunk.
    result = {"certify": cert.count.tolist()}
    run(0.25)
    if rank == 0:
        log.write_text(log.read_text()[:-60])
    result["resumed"] = run(0.25).count.tolist()
    try:
        run(0.5)
    except ValueError as error:
        result["refused"] = "noise" in str(error)
    print("RESULT", json.dumps(result))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))

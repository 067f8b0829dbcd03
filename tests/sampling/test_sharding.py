"""Devices and processes split the work, and get the counts of one device."""

import json
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import smoothjax as sj
from tests.helpers import KEY, ROOT, assert_same, finish, python, threshold

X = jnp.array([200, 140, 130, 255, 10], jnp.float32)[:, None] / 255


def model(x):
    return threshold(x - 0.5)


@pytest.mark.parametrize(
    "size, noise, options",
    [
        (1, sj.Gaussian(0.25), {}),
        (5, sj.Gaussian(0.25), {"batch_size": 6, "bound": "runner_up"}),
        (5, sj.Gaussian([0.25]), {"share_noise": True, "stop": sj.StopWithin(0.05)}),
        (5, sj.Laplace(0.25), {"stop": sj.StopAtRadii([0.1])}),
        (5, sj.Uniform(0.5), {"stop": sj.StopAtRadii([0.1])}),
        (5, sj.QuantizedGaussian(0.25), {"stop": sj.StopAtRadii([0.1])}),
    ],
)
def test_certify(mesh, size, noise, options):
    assert mesh.size == 8
    alone, spread = (
        sj.certify(KEY, model, X[:size], noise, num_samples=1003, mesh=m, **options)
        for m in (None, mesh)
    )
    for name in ("prediction", "count", "runner_up_count", "num_samples"):
        assert_same(getattr(alone, name), getattr(spread, name))
    # The two programs are fused differently, so the last bit of a radius may differ.
    np.testing.assert_allclose(alone.radius, spread.radius, rtol=0, atol=5e-7)
    assert alone.prediction[0] == 1


def test_predict_and_quantiles_on_a_mesh_with_two_explicit_axes():
    mesh, noise = jax.make_mesh((2, 4), ("a", "b"), devices=jax.devices("cpu")), sj.Gaussian(0.25)
    assert_same(*(sj.predict(KEY, model, X, noise, mesh=m) for m in (None, mesh)))
    assert_same(
        *(
            sj.certify_quantile(KEY, model, X, noise, radius=0.1, num_samples=301, mesh=m)
            for m in (None, mesh)
        )
    )


def test_a_sharded_certificate_can_be_used(mesh):
    explicit = jax.make_mesh((8,), ("devices",), devices=jax.devices("cpu"))
    for devices in (mesh, explicit):
        run = jax.jit(
            lambda x, devices=devices: sj.certify(
                KEY, model, x, sj.Gaussian(0.25), num_samples=100, mesh=devices
            )
        )
        cert = run(X)
        assert cert.covers(0 * X)[0] and cert.radius_in(1)[0] > 0
        assert sj.certified_accuracy(cert, [1, 1, 1, 1, 0], 0.0) >= 0.6


def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script, log = ROOT / "tests/sampling/distributed_worker.py", tmp_path / "run.tsv"
    workers = [python(script, port, rank, log) for rank in range(2)]
    try:
        outputs = [finish(worker) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    alone = sj.certify(KEY, model, X, sj.Gaussian(0.25), num_samples=1003, stop=sj.StopWithin(0.05))
    for output in outputs:
        result = json.loads(output.partition("RESULT ")[2].partition("\n")[0])
        assert result == {
            "certify": alone.count[:2].tolist(),
            "resumed": alone.count.tolist(),
            "refused": True,
        }
    assert sj.read_run(log).count.tolist() == alone.count.tolist()

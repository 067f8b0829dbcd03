"""Devices and processes split the work, and get the counts of one device."""

import json
import socket

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial

import smoothjax as sj
from smoothjax._sampling import job
from tests.helpers import KEY, ROOT, assert_same, finish, python
from tests.sampling.helpers import HEAD, HIDDEN, ROWS, X, model, network, votes


@pytest.mark.slow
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


@pytest.mark.slow
def test_predict_and_quantiles_on_a_mesh_with_two_explicit_axes():
    mesh, noise = jax.make_mesh((2, 4), ("a", "b"), devices=jax.devices("cpu")), sj.Gaussian(0.25)
    assert_same(*(sj.predict(KEY, model, X, noise, mesh=m) for m in (None, mesh)))
    assert_same(
        *(
            sj.certify_quantile(KEY, model, X, noise, radius=0.1, num_samples=301, mesh=m)
            for m in (None, mesh)
        )
    )


@pytest.mark.slow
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


@pytest.mark.slow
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
            "split weights": votes(Partial(network, HIDDEN, HEAD)).tolist(),
            "exchanges": 1,
            "other key": True,
        }
    assert sj.read_run(log).count.tolist() == alone.count.tolist()


def grid(kind):
    return Mesh(
        np.reshape(jax.devices("cpu")[:4], (2, 2)), ("data", "model"), axis_types=(kind,) * 2
    )


def on(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


@pytest.fixture(scope="module")
def expected():
    return votes(Partial(network, HIDDEN, HEAD))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("under_jit", [False, True])
@pytest.mark.parametrize("case", ["inputs", "ambient", "weights", "ambient weights", "constraint"])
def test_shardings_change_no_vote(kind, under_jit, case, expected):
    mesh = grid(kind)
    x = on(mesh, ROWS, "data") if case == "inputs" else ROWS
    head = on(mesh, HEAD, None, "model") if "weights" in case else HEAD
    constrain = jax.lax.with_sharding_constraint if kind == AxisType.Auto else jax.sharding.reshard

    def run(head, x):
        if case != "constraint":
            return votes(Partial(network, HIDDEN, head), x)
        rows = NamedSharding(mesh, P("data"))
        return votes(lambda x: constrain(network(HIDDEN, head, x), rows), x, mesh=mesh)

    with jax.set_mesh(mesh if "ambient" in case else None):
        assert_same((jax.jit(run) if under_jit else run)(head, x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights_stay_sharded(kind, monkeypatch):
    """No device may hold the whole of the large matrix, at any point in the compiled code."""
    mesh, large, seen = grid(kind), jax.random.normal(KEY, (8, 1022)), []
    weights, jit = on(mesh, large, None, "model"), job.compiled

    def spy(function, options):
        def run(*arguments):
            seen.append(jit(function, options).lower(*arguments).compile().as_text())
            return jit(function, options)(*arguments)

        return run

    expected = votes(lambda x: x @ large, batch_size=20)
    monkeypatch.setattr(job, "compiled", spy)
    assert_same(votes(lambda x: x @ weights, batch_size=20, mesh=mesh), expected)
    assert "[8,511]" in seen[0] and "[8,1022]" not in seen[0]
    assert "20,511]" in seen[0] and "40,511]" not in seen[0]  # The other axis splits the rows.


@pytest.mark.slow
def test_a_data_set_with_sharded_inputs_and_weights(tmp_path):
    mesh, labels = grid(AxisType.Explicit), np.arange(4)

    def run(head, x):
        return sj.certify_dataset(
            KEY,
            Partial(network, HIDDEN, head),
            x,
            labels,
            sj.Gaussian(1.0),
            num_samples=40,
            path=tmp_path / "run",
            progress=False,
        )

    whole = run(HEAD, ROWS)
    (tmp_path / "run").write_text("".join((tmp_path / "run").read_text().splitlines(True)[:2]))
    with jax.set_mesh(mesh):
        assert_same(run(on(mesh, HEAD, None, "model"), on(mesh, ROWS, "data")).count, whole.count)


def test_a_model_with_a_shard_map_of_its_own(expected):
    mesh = grid(AxisType.Auto)
    specs = {"in_specs": (P(None, "model"), P("data")), "out_specs": P("data", "model")}
    inner = jax.shard_map(lambda head, x: network(HIDDEN, head, x), mesh=mesh, **specs)
    assert_same(votes(lambda x: inner(HEAD, x), batch_size=8), expected)


def test_weights_on_other_devices_than_the_mesh_are_refused(mesh):
    head = on(grid(AxisType.Auto), HEAD, None, "model")
    with pytest.raises(ValueError, match="other devices"):
        votes(Partial(network, HIDDEN, head), mesh=mesh)

"""`fit` gives the weights of one device on many, and on several processes."""

import functools
import socket

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import smoothjax as sj
from smoothjax._training.trainer import Trainer
from tests.helpers import ROOT, assert_same, finish, python
from tests.training.helpers import interrupt
from tests.training.sharded import CONTEXT, Net, X, Y, counts, fit, split


def grid(kind):
    devices = np.reshape(jax.devices("cpu")[:4], (2, 2))
    return Mesh(devices, ("data", "model"), axis_types=(kind, kind))


@functools.cache
def alone():
    with jax.set_mesh(None):
        return fit(Net())


def assert_as_alone(model):
    ours, theirs = (jax.tree.leaves(nnx.state(m, nnx.Param)) for m in (model, alone()))
    for first, second in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(first.addressable_data(0), second, atol=1e-5)


kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


@pytest.mark.slow
def test_sharded_data_and_dropout_and_certifying_the_result():
    mesh = grid(AxisType.Explicit)
    x, y, context = jax.device_put((X, Y, CONTEXT), NamedSharding(mesh, PartitionSpec("data")))
    model = fit(Net(), x=x, y=y, context=context, mesh=mesh)
    assert_as_alone(model)
    assert_same([counts(model), counts(model, mesh=mesh)], [counts(alone())] * 2)


@pytest.mark.slow
@kinds
def test_an_ambient_mesh_splits_the_batch(kind):
    seen = []

    def look(key, x):
        jax.debug.inspect_array_sharding(x, callback=lambda s: seen.append(s.shard_shape(x.shape)))
        return x

    with jax.set_mesh(mesh := grid(kind)):
        noise = sj.Gaussian(jax.numpy.asarray(0.25))
        watch = {"on_epoch": lambda model, _: seen.append(jax.sharding.get_mesh())}
        model = fit(Net(), jax.random.key(0), noise=noise, augment=look, **watch)
        assert model(X, CONTEXT).sharding.mesh == mesh
    assert seen[-3:] == [(2, 4), mesh, mesh]
    assert_as_alone(model)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["named", "bare", "reshard"])
def test_a_model_with_sharding_constraints(how, tmp_path):
    mesh, spec = (
        grid(AxisType.Explicit if how == "reshard" else AxisType.Auto),
        PartitionSpec("data"),
    )
    constrain = {
        "named": lambda x: jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec)),
        "bare": lambda x: jax.lax.with_sharding_constraint(x, spec),
        "reshard": lambda x: jax.sharding.reshard(x, spec),
    }[how]
    path = tmp_path / "state" if how == "bare" else None  # Its fingerprint needs the mesh too.
    assert_as_alone(fit(Net(constrain), mesh=mesh, state_path=path))


@pytest.mark.slow
@kinds
def test_sharded_weights_and_moments_stay_sharded_through_a_resume(kind, tmp_path, monkeypatch):
    mesh, path, shards, step = grid(kind), tmp_path / "state", [], Trainer.step

    def spy(trainer, *arguments):
        kernels = [leaf for leaf in trainer.state if leaf.shape == (4, 8)]
        shards.append([leaf.addressable_data(0).shape for leaf in kernels])
        return step(trainer, *arguments)

    reference = alone().first.kernel[...]
    monkeypatch.setattr(Trainer, "step", spy)
    with pytest.raises(KeyboardInterrupt):
        fit(split(Net(), mesh), state_path=path, on_epoch=interrupt)
    model = fit(start := split(Net(), mesh), state_path=path, mesh=mesh)
    assert shards == [[(4, 4)] * 3] * 8  # The kernel and its two moments, in each step.
    assert model.first.kernel[...].sharding == start.first.kernel[...].sharding
    np.testing.assert_allclose(model.first.kernel[...], reference, atol=1e-5)
    assert_same(counts(model), counts(alone()))


def test_a_state_resumes_on_other_devices(mesh, tmp_path):
    path, epochs = tmp_path / "state", []
    with pytest.raises(KeyboardInterrupt):
        fit(Net(), state_path=path, on_epoch=interrupt, mesh=mesh)
    assert_as_alone(fit(Net(), state_path=path, on_epoch=lambda _, m: epochs.append(m["epoch"])))
    assert epochs == [2]


def test_a_wrong_mesh_is_refused(mesh):
    with pytest.raises(ValueError, match="other devices"):
        fit(split(Net(), grid(AxisType.Auto)), mesh=mesh)
    with pytest.raises(TypeError, match="`mesh`"):
        fit(Net(), mesh=jax.devices())


@pytest.mark.slow
def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script, disks = ROOT / "tests/training/distributed_worker.py", [tmp_path / n for n in "ab"]
    for disk in disks:
        disk.mkdir()
    workers = [python(script, port, rank, cwd=disk) for rank, disk in enumerate(disks)]
    try:
        kernel, votes = alone().first.kernel[...], counts(alone())
        for worker in workers:
            finish(worker)
    finally:
        for worker in workers:
            worker.kill()
    assert [(disk / "state").exists() for disk in disks] == [True, False]
    for disk in disks:
        with np.load(disk / "result.npz") as result:
            np.testing.assert_allclose(result["kernels"], [kernel] * 2, atol=1e-5)
            assert_same(result["votes"], np.stack([votes] * 3))

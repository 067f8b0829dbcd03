"""`fit` and `certify_dataset` take the same forms of data, and each gives what arrays give."""

import functools
import itertools
import types

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._data.opening import choose_examples
from smoothjax._training import feed, trainer
from tests.helpers import KEY, assert_same
from tests.training.helpers import NOISE, interrupt, linear

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 2), np.uint8)
X, Y = PIXELS / np.float32(255), np.int32(PIXELS[:, 0] > 127)
INDICES = [11, 2, 15, 7]


def fit(inputs, labels=None, **options):
    usual = {"epochs": 3, "target_radius": 0.2, "progress": False}
    return np.asarray(sj.fit(KEY, linear(), inputs, labels, NOISE, **usual | options).kernel[...])


def certify(inputs, labels=None, model=None, **options):
    usual = {"num_samples": 100, "progress": False}
    return sj.certify_dataset(KEY, model or linear(), inputs, labels, NOISE, **usual | options)


class Source:
    def __init__(self, item=lambda i: {"image": PIXELS[i], "label": Y[i]}):
        self.item = item

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.item(index)


class OnDisk:
    """Like an HDF5 array that is too large for memory."""

    shape, dtype = PIXELS.shape, PIXELS.dtype

    def __len__(self):
        return 16

    def __getitem__(self, rows):
        assert np.all(np.diff(rows) > 0)
        return PIXELS[rows]


class Loader:
    """Gives two batches, in the same memory."""

    def __init__(self, labels=Y, **more):
        self.arrays = {"x": X, "y": labels, **more}

    def __len__(self):
        return 2

    def __iter__(self):
        batch = {name: array[:8].copy() for name, array in self.arrays.items()}
        yield batch
        for name, array in self.arrays.items():
            batch[name][:] = array[8:]
        yield batch


def tensors():
    return tuple(map(pytest.importorskip("torch").tensor, (X, Y)))


def torch_data():
    return pytest.importorskip("torch").utils.data


def elsewhere(array, dtype=None):
    """A tensor that, like one on a GPU, NumPy cannot read as it is."""
    torch = pytest.importorskip("torch")

    class OnDevice(torch.Tensor):
        def __array__(self, *_, **__):
            raise TypeError("Cannot convert a cuda:0 tensor to NumPy.")

        def numpy(self, *, force=False):
            return self.as_subclass(torch.Tensor).numpy(force=True) if force else self.__array__()

    return torch.tensor(array).to(dtype and getattr(torch, dtype)).as_subclass(OnDevice)


def grain():
    return pytest.importorskip("grain").MapDataset.source(Source())


def table():
    pandas = pytest.importorskip("pandas")
    return pandas.DataFrame(X), pandas.Series(Y, index=range(16, 0, -1))


FORMS = {
    "pixels": lambda: (PIXELS, Y),
    "lists": lambda: (X.tolist(), Y.tolist()),
    "JAX": lambda: (jnp.asarray(X), jnp.asarray(Y)),
    "pandas": table,
    "tensors": tensors,
    "GPU tensors": lambda: (elsewhere(X).requires_grad_(), elsewhere(Y, "bfloat16")),
    "lists of them": lambda: (list(elsewhere(X)), list(elsewhere(Y))),
    "items of them": lambda: (list(zip(elsewhere(X), elsewhere(Y), strict=True)), None),
    "bfloat16 one-hot": lambda: (X, jnp.eye(2, dtype=jnp.bfloat16)[Y]),
    "Grain": lambda: (grain(), None),
    "Grain in batches": lambda: (grain().batch(8).map(dict), None),
    "on a disk": lambda: (OnDisk(), Y),
    "one-hot": lambda: (X, np.eye(2)[Y]),
    "a column": lambda: (X, Y[:, None]),
    "booleans": lambda: (X, Y > 0),
    "whole floats": lambda: (X, 1.0 * Y),
    "dicts": lambda: (Source(), None),
    "one-hot pairs": lambda: (list(zip(X, np.eye(2)[Y], strict=True)), None),
    "items beside one-hot": lambda: (Source(X.__getitem__), np.eye(2)[Y]),
    "TensorDataset": lambda: (torch_data().TensorDataset(*tensors()), None),
    "loader": lambda: (Loader(index=np.arange(16)), None),
    "one-hot loader": lambda: (Loader(np.eye(2)[Y]), None),
    "DataLoader": lambda: (
        torch_data().DataLoader(torch_data().TensorDataset(*tensors()), 8),
        None,
    ),
}


@pytest.fixture
def fed(monkeypatch):
    """The batches that `fit` hands to its step, which is then not compiled."""
    seen = []
    monkeypatch.setattr(trainer.Trainer, "step", lambda _, __, batch: seen.append(batch) or {})
    monkeypatch.setattr(feed, "_SMALL", 0)
    return seen


@functools.cache
def from_arrays():
    return certify(X, Y, indices=INDICES)


@pytest.mark.parametrize("form", FORMS)
def test_both_take_every_form(form, fed):
    found, expected = certify(*FORMS[form](), indices=INDICES), from_arrays()
    titles = {"columns": ["0", "1"]} if form == "pandas" else {}
    assert found.settings == {**expected.settings, **titles}
    assert_same((found.label, found.count), (expected.label, expected.count))

    fit(*FORMS[form](), epochs=1, target_radius=None)
    x, y = (np.concatenate(parts) for parts in list(zip(*fed, strict=True))[:2])
    order, x = np.lexsort(x.T), x / np.float32(255) if x.dtype == np.uint8 else x
    assert_same((x[order], y[order]), (X[np.lexsort(X.T)], Y[np.lexsort(X.T)]))
    assert y.dtype.kind == "i"


@pytest.mark.parametrize("call", [functools.partial(fit, target_radius=None), certify])
@pytest.mark.parametrize(
    "inputs, labels, message",
    [
        (X, np.full((16, 2), 0.6), "not a single 1 among zeros|sum to 1"),
        (X, Y + 0.5, "must be integers"),
        (X, jnp.asarray(257 * Y, jnp.bfloat16), "may have been rounded"),
        (X, Y[1:], "each of the 16 inputs"),
        (Source(X.__getitem__), Y[1:], "each of the 16 inputs"),
        (Source(lambda i: (X[i], 2 * i)), None, "from 0 to 1"),
        ([(PIXELS, Y)] * 2, None, "looks like a whole batch"),
        (PIXELS, None, "`labels` can be None only"),
        (PIXELS.astype(int), Y, "floating point"),
        (Loader(), Y, "`labels` comes from the batches"),
        (Loader(Y + 1), None, "from 0 to 1"),
    ],
)
def test_both_refuse_bad_data(call, inputs, labels, message, fed):
    with pytest.raises((TypeError, ValueError), match=message):
        call(inputs, labels)


def test_bfloat16_tensors_as_inputs_and_context(fed):
    class Weighed(nnx.Module):
        def __init__(self):
            self.layer = linear()

        def __call__(self, x, context):
            return self.layer(x * context["factor"])

    x, context = elsewhere(X, "bfloat16"), {"factor": elsewhere(X + 1, "bfloat16")}
    same, plain = (
        x.float().numpy(force=True),
        {"factor": context["factor"].float().numpy(force=True)},
    )
    found, expected = (
        certify(a, Y, Weighed(), context=c) for a, c in [(x, context), (same, plain)]
    )
    assert_same(found.count, expected.count)
    sj.fit(KEY, Weighed(), x, Y, NOISE, context=context, epochs=1, progress=False)
    rows = fed[0].positions
    assert_same((fed[0].inputs, fed[0].context["factor"]), (same[rows], plain["factor"][rows]))


@pytest.mark.slow
@pytest.mark.parametrize("call", [functools.partial(fit, target_radius=None), certify])
def test_the_advice_about_grain_works(call, fed):
    kept = grain().filter(lambda item: item["image"][1] > 50)
    sizes = {"indices": range(8)} if call is certify else {"steps_per_epoch": 1}
    for data, options, advice in [
        (grain().repeat(), {}, r"leave out its `\.repeat\(\)`"),
        (kept.map(dict), {}, r"Pass `list\(inputs\)`"),
        (grain().repeat().batch(8), {}, f"no length.*`{next(iter(sizes))}"),
        (kept.to_iter_dataset(), sizes, r"Add Grain's `\.batch"),
    ]:
        with pytest.raises((TypeError, ValueError), match=advice):
            call(data, **options)
    call(list(kept))
    call(grain().repeat().batch(8), **sizes)
    found = call(kept.to_iter_dataset().batch(8), **sizes)
    assert_same(found.label if call is certify else fed[-1].labels, Y[PIXELS[:, 1] > 50][:8])


def batches(shift=0):
    for epoch in itertools.count():
        for rows in np.random.default_rng([0, 0, epoch]).permutation(16).reshape(2, 8):
            yield {"image": PIXELS[rows], "label": Y[rows], "index": rows + shift}


@pytest.mark.slow
def test_a_data_set_and_a_loader_train_and_resume_as_arrays_do(tmp_path):
    expected = fit(PIXELS, Y, batch_size=8)
    kinds = {Source: {"batch_size": 8}, batches: {"steps_per_epoch": 2, "num_inputs": 16}}
    for make, options in kinds.items():
        options["state_path"] = tmp_path / make.__name__
        with pytest.raises(KeyboardInterrupt):
            fit(make(), on_epoch=interrupt, **options)
        assert_same(fit(make(), **options), expected)
    with pytest.raises(ValueError, match="differ: inputs"):
        fit(Source(lambda i: (PIXELS[i] // 2, Y[i])), **kinds[Source])


def test_the_classes_of_a_loader_s_data_set_are_kept_for_the_check_of_labels():
    loader = Loader(2 * Y)
    loader.dataset = types.SimpleNamespace(classes=["ant", "bee", "cat"])
    found, _ = choose_examples(loader, None, None, every=1, indices=None, integers=False)
    assert found.inputs.classes == loader.dataset.classes


def test_a_loader_without_an_end_is_certified_at_given_indices():
    endless = itertools.cycle([(X[:8], Y[:8]), (X[8:], Y[8:])])
    with pytest.raises(TypeError, match=r"never end.*`indices=range"):
        certify(endless)
    assert_same(certify(endless, indices=INDICES).count, from_arrays().count)
    with pytest.raises(ValueError, match="Turn off the loader's shuffling"):
        certify(batches(), indices=INDICES)


@pytest.mark.parametrize(
    "inputs, options, message",
    [
        (batches(), {}, "pass `steps_per_epoch`"),
        (batches(), {"steps_per_epoch": 2}, "needs `num_inputs`"),
        (batches(), {"steps_per_epoch": 2, "batch_size": 4}, "`batch_size` comes from"),
        (batches(16), {"steps_per_epoch": 2, "num_inputs": 16}, "`num_inputs` is 16"),
        (iter([]), {"steps_per_epoch": 2}, "ran out"),
        (iter([(PIXELS[0], 1)]), {"steps_per_epoch": 2}, "whole batches"),
        (iter([(X, Y), (PIXELS, Y)]), {"steps_per_epoch": 2, "target_radius": None}, "hold uint8"),
    ],
)
def test_a_bad_loader_is_named(inputs, options, message, fed):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(inputs, **options)

"""The models that come with the package."""

import hashlib

import numpy as np
import pytest

import smoothjax as sj
from smoothjax._program.fingerprint import fingerprints
from smoothjax._program.modules import evaluation_copy
from smoothjax._program.tracing import trace_model
from smoothjax.models._shipped import SHIPPED

# The manual's figures were measured on these very files.
DIGESTS = {
    "cifar10-0.25": "640516678d80a866",
    "cifar10-0.5": "b6eff76a4a61978f",
    "cifar10-1.0": "ab0f38948708672a",
    "cifar10-0.25-large": "e80bcb02c01344bf",
    "cifar10-0.5-large": "582c4af371d3be6e",
    "cifar10-1.0-large": "26935e4190125563",
    "fashion-mnist-0.5": "3e190b6d4f2ec3d0",
}


@pytest.mark.parametrize("name", SHIPPED)
def test_it_is_the_measured_file_and_knows_its_noise_and_classes(name):
    saved = sj.models.pretrained(name)
    assert hashlib.sha256(SHIPPED[name].read_bytes()).hexdigest()[:16] == DIGESTS[name]
    assert name.removesuffix("-large").endswith(f"-{saved.noise.sigma}")
    assert saved.classes[8] in ("ship", "Bag")


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ValueError, match=r"Choose from cifar10-0\.25"):
        sj.models.pretrained("cifar10")


@pytest.mark.parametrize(
    ("name", "shape", "stored"),
    [
        ("cifar10-0.5", (32, 32, 3), "c735f2769d5fc655"),
        ("fashion-mnist-0.5", (28, 28, 1), "380b621eee54fc4e"),
    ],
)
def test_its_weights_have_the_fingerprint_that_logs_of_0_3_0_store(name, shape, stored):
    """It follows the order in which a model uses its arrays. If it changes, no log resumes."""
    model = evaluation_copy(sj.models.pretrained(name).model)
    program = trace_model(model, np.zeros((1, *shape), np.float32), 1)
    assert fingerprints(program)["weights"] == stored

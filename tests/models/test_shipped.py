"""The models that come with the package."""

import hashlib

import pytest

import smoothjax as sj
from smoothjax.models._shipped import SHIPPED

# The manual's figures were measured on these very files.
DIGESTS = {
    "cifar10-0.5": "e3a075a9f26d7e4f",
    "cifar10-1.0": "94936cebaa28c7fe",
    "fashion-mnist-0.5": "3e190b6d4f2ec3d0",
}


@pytest.mark.parametrize("name", SHIPPED)
def test_it_is_the_measured_file_and_knows_its_noise_and_classes(name):
    saved = sj.models.pretrained(name)
    assert hashlib.sha256(SHIPPED[name].read_bytes()).hexdigest()[:16] == DIGESTS[name]
    assert name.endswith(f"-{saved.noise.sigma}") and saved.classes[8] in ("ship", "Bag")


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ValueError, match=r"Choose from cifar10-0\.5"):
        sj.models.pretrained("cifar10")

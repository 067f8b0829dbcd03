"""The models that come with the package."""

import hashlib

import pytest

import smoothjax as sj
from smoothjax.models._shipped import SHIPPED

# The manual's figures were measured on these very files.
DIGESTS = {
    "cifar10-0.25": "640516678d80a866",
    "cifar10-0.5": "b6eff76a4a61978f",
    "cifar10-1.0": "ab0f38948708672a",
    "fashion-mnist-0.5": "3e190b6d4f2ec3d0",
}


@pytest.mark.parametrize("name", SHIPPED)
def test_it_is_the_measured_file_and_knows_its_noise_and_classes(name):
    saved = sj.models.pretrained(name)
    assert hashlib.sha256(SHIPPED[name].read_bytes()).hexdigest()[:16] == DIGESTS[name]
    assert name.endswith(f"-{saved.noise.sigma}") and saved.classes[8] in ("ship", "Bag")


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ValueError, match=r"Choose from cifar10-0\.25"):
        sj.models.pretrained("cifar10")

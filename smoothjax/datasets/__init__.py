"""Standard data sets and folders of images, as float32 inputs in [0, 1] with integer labels."""

from smoothjax.datasets._folder import ImageFolder, image_folder
from smoothjax.datasets._standard import Dataset, Split, cifar10, digits, fashion_mnist, mnist

__all__ = [
    "Dataset",
    "ImageFolder",
    "Split",
    "cifar10",
    "digits",
    "fashion_mnist",
    "image_folder",
    "mnist",
]

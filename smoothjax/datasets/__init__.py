"""Standard data sets, folders of images and tables, as float32 inputs with integer labels."""

from smoothjax.datasets._folder import ImageFolder, image_folder
from smoothjax.datasets._standard import Dataset, Split, cifar10, digits, fashion_mnist, mnist
from smoothjax.datasets._table import TableFile, read_table

__all__ = [
    "Dataset",
    "ImageFolder",
    "Split",
    "TableFile",
    "cifar10",
    "digits",
    "fashion_mnist",
    "image_folder",
    "mnist",
    "read_table",
]

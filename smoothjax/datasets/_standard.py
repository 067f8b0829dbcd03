"""The named data sets, from a folder or from a checksummed download.

MNIST and Fashion-MNIST come as IDX files, and CIFAR-10 as records of bytes. A split whose files are
absent keeps its error until it is asked for, so certifying needs no training files.
"""

import gzip
import math
import os
import tarfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from smoothjax._files.atomic import PathLike
from smoothjax._validation import import_extra

_IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
_CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
_CIFAR_FILES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_CIFAR_RECORD = 1 + 3 * 32 * 32  # Bytes: a label, and an image with its channels first.


class _Source(NamedTuple):
    url: str
    files: tuple[str, ...]
    checksums: tuple[str, ...]


_SOURCES = {
    "mnist": _Source(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        _IDX_FILES,
        (
            "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "md5:d53e105ee54ea40749a09fcbcd1e9432",
            "md5:9fb629c4189551a2d022fa330f9573f3",
            "md5:ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion-mnist": _Source(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        _IDX_FILES,
        (
            "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "md5:25c81989df183df01b3e8a0aad5dffbe",
            "md5:bef4ecab320f06d8554ea6380940ec79",
            "md5:bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
    "cifar10": _Source(
        "https://www.cs.toronto.edu/~kriz/",
        (_CIFAR_ARCHIVE,),
        ("sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",),
    ),
}

_DIGIT_NAMES = tuple("0123456789")
_FASHION_NAMES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_CIFAR_NAMES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
NAMED_CLASSES = {"cifar10": _CIFAR_NAMES, "fashion-mnist": _FASHION_NAMES}


class Split(NamedTuple):
    """Inputs, and a class index for each. Images are shaped `[batch, height, width, channels]`."""

    inputs: np.ndarray
    labels: np.ndarray


class Dataset:
    """A data set in its standard split and order.

    If the files of only one split are there, asking for the other raises the error.

    Attributes:
        class_names: The name of each class.
    """

    def __init__(
        self, *, train: Split | OSError, test: Split | OSError, class_names: tuple[str, ...]
    ) -> None:
        if isinstance(train, OSError) and isinstance(test, OSError):
            raise test
        self._splits = {"train": train, "test": test}
        self.class_names = class_names

    @property
    def train(self) -> Split:
        """The training inputs and labels."""
        return self._split("train")

    @property
    def test(self) -> Split:
        """The test inputs and labels."""
        return self._split("test")

    def _split(self, name: str) -> Split:
        split = self._splits[name]
        if isinstance(split, OSError):
            raise split
        return split

    def __repr__(self) -> str:
        shapes = [
            f"{name}={split.inputs.shape}"
            for name, split in self._splits.items()
            if isinstance(split, Split)
        ]
        return f"Dataset({', '.join(shapes)}, {len(self.class_names)} classes)"


def digits() -> Dataset:
    """The 1,797 handwritten 8x8 digits that ship with scikit-learn (Alpaydin and Kaynak, 1998).

    Every fifth image is held out. Pixels have 17 levels. It needs the `examples` extra, but
    downloads nothing.

    Examples:
        >>> sj.datasets.digits()
        Dataset(train=(1437, 8, 8, 1), test=(360, 8, 8, 1), 10 classes)
    """
    data = import_extra("sklearn.datasets", "examples").load_digits()
    inputs = (data.images[..., None] / 16).astype(np.float32)
    labels = data.target.astype(np.int32)
    held_out = np.arange(len(labels)) % 5 == 0
    train = Split(inputs[~held_out], labels[~held_out])
    test = Split(inputs[held_out], labels[held_out])
    return Dataset(train=train, test=test, class_names=_DIGIT_NAMES)


def mnist(*, folder: PathLike | None = None) -> Dataset:
    """MNIST (LeCun et al., 1998): 60,000 and 10,000 handwritten digits, 28x28.

    Args:
        folder: A folder with the IDX files, gzipped or not. Without it, they are downloaded
            once, to the user's cache or to the folder named by `SMOOTHJAX_DATA`. Downloading needs
            the `examples` extra.
    """
    return _read_idx_set("mnist", folder, _DIGIT_NAMES)


def fashion_mnist(*, folder: PathLike | None = None) -> Dataset:
    """Fashion-MNIST (Xiao et al., 2017): 60,000 and 10,000 images of clothes, 28x28.

    Args:
        folder: As for `mnist`.
    """
    return _read_idx_set("fashion-mnist", folder, _FASHION_NAMES)


def cifar10(*, folder: PathLike | None = None) -> Dataset:
    """CIFAR-10 (Krizhevsky, 2009): 50,000 and 10,000 colour images, 32x32.

    Args:
        folder: A folder with the binary version, as its archive or unpacked. Without it, the
            archive is downloaded, as for `mnist`. The Python version is a pickle, and is not read.
    """
    place = _locate("cifar10", folder, (_CIFAR_ARCHIVE,))
    batches = _cifar_batches(place)

    def read(names: Sequence[str]) -> Split | OSError:
        absent = [name for name in names if name not in batches]
        if absent:
            return FileNotFoundError(f"{place} has no {absent[0]}.")
        return _cifar_split(b"".join(batches[name] for name in names))

    train = read(_CIFAR_FILES[:-1])
    test = read(_CIFAR_FILES[-1:])
    return Dataset(train=train, test=test, class_names=_CIFAR_NAMES)


def _locate(name: str, folder: PathLike | None, files: Sequence[str]) -> Path:
    """The caller's folder, or the cache with these files downloaded."""
    if folder is not None:
        return Path(folder).expanduser()
    pooch = import_extra("pooch", "examples")
    source = _SOURCES[name]
    root = os.environ.get("SMOOTHJAX_DATA") or pooch.os_cache("smoothjax")
    cache = Path(root).expanduser() / name
    for file in files:
        checksum = source.checksums[source.files.index(file)]
        try:
            pooch.retrieve(source.url + file, checksum, fname=file, path=cache)
        except OSError as error:
            raise OSError(
                f"Cannot download {source.url}{file} to {cache} ({type(error).__name__}). If you "
                "have the files, name their folder: `folder=` in Python, or `--data-dir`."
            ) from error
    return cache


def _read_idx_set(name: str, folder: PathLike | None, class_names: tuple[str, ...]) -> Dataset:
    def read(files: Sequence[str]) -> Split | OSError:
        try:
            place = _locate(name, folder, files)
            images, labels = (_read_idx(place / file) for file in files)
        except OSError as error:
            return error
        if images.ndim != 3 or labels.shape != images.shape[:1]:
            raise ValueError(
                f"{place} holds images of shape {images.shape}, which do not fit its labels of "
                f"shape {labels.shape}."
            )
        return Split(images[..., None] / np.float32(255), labels.astype(np.int32))

    return Dataset(train=read(_IDX_FILES[:2]), test=read(_IDX_FILES[2:]), class_names=class_names)


def _read_idx(packed: Path) -> np.ndarray:
    path = packed if packed.exists() else packed.with_suffix("")
    if not path.exists():
        raise FileNotFoundError(f"{packed.parent} holds neither {packed.name} nor {path.name}.")
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if path == packed else data
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    # The header is two zeros, an 8 for bytes, the rank, and then four bytes for each axis.
    rank = data[3] if len(data) >= 8 and data.startswith(b"\0\0\x08") else 0
    shape = [int.from_bytes(data[4 * axis : 4 * axis + 4]) for axis in range(1, rank + 1)]
    if not rank or len(data) != 4 + 4 * rank + math.prod(shape):
        raise ValueError(f"{path} is not a whole IDX file of bytes.")
    return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape)


def _cifar_batches(folder: Path) -> dict[str, bytes]:
    for place in (folder, folder / "cifar-10-batches-bin"):
        found = [name for name in _CIFAR_FILES if (place / name).exists()]
        if found:
            return {name: (place / name).read_bytes() for name in found}
    path = folder / _CIFAR_ARCHIVE
    if not path.exists():
        raise FileNotFoundError(
            f"{folder} holds neither {_CIFAR_ARCHIVE} nor {_CIFAR_FILES[-1]}. The binary version "
            "of CIFAR-10 is needed: the Python version is a pickle, which is unsafe to read."
        )
    try:
        with tarfile.open(path) as archive:
            files = ((Path(member.name).name, archive.extractfile(member)) for member in archive)
            contents = {name: file.read() for name, file in files if file}
        return {name: contents[name] for name in _CIFAR_FILES}
    except (EOFError, KeyError, tarfile.TarError, zlib.error) as error:
        raise ValueError(f"{path} is damaged or incomplete: {error}") from error


def _cifar_split(data: bytes) -> Split:
    if len(data) % _CIFAR_RECORD:
        raise ValueError("A CIFAR-10 batch file is cut short. Fetch the files again.")
    records = np.frombuffer(data, np.uint8).reshape(-1, _CIFAR_RECORD)
    images = np.ascontiguousarray(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    return Split(images / np.float32(255), records[:, 0].astype(np.int32))

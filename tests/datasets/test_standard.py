import functools
import gzip
import hashlib
import http.server
import tarfile
import threading

import numpy as np
import pytest

import smoothjax as sj
from smoothjax.datasets import _standard

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)
COLOUR = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)


@pytest.fixture
def folder(tmp_path):
    """Small files in the standard formats."""
    (folder := tmp_path / "files").mkdir()
    for name in _standard._IDX_FILES:
        array = IMAGES if "images" in name else np.uint8([7, 8, 9])
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (folder / name).write_bytes(gzip.compress(header + array.tobytes()))
    (batch := tmp_path / "batch").write_bytes(b"\x04" + COLOUR.transpose(2, 0, 1).tobytes())
    with tarfile.open(folder / "cifar-10-binary.tar.gz", "w:gz") as archive:
        for name in _standard._CIFAR_FILES:
            archive.add(batch, f"cifar-10-batches-bin/{name}")
    return folder


@pytest.fixture
def server(folder, tmp_path, monkeypatch):
    """Stands in for every source."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name, source in _standard._SOURCES.items():
            sums = [
                hashlib.sha256((folder / file).read_bytes()).hexdigest() for file in source.files
            ]
            local = source._replace(url=f"http://127.0.0.1:{server.server_port}/", checksums=sums)
            monkeypatch.setitem(_standard._SOURCES, name, local)
        monkeypatch.setenv("SMOOTHJAX_DATA", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()


@pytest.mark.parametrize(
    "load, image, label",
    [
        (sj.datasets.mnist, IMAGES[0, ..., None], 7),
        (sj.datasets.fashion_mnist, IMAGES[0, ..., None], 7),
        (sj.datasets.cifar10, COLOUR, 4),
    ],
)
def test_a_download_is_cached_and_reads_like_the_folder(server, folder, load, image, label):
    results = [load(folder=folder), load()]
    for file in folder.iterdir():
        file.unlink()
    for data in (*results, load()):
        assert data.train.inputs.dtype == np.float32 and data.test.labels[0] == label
        np.testing.assert_array_equal(data.test.inputs[0], image / np.float32(255))


def test_a_wrong_or_failed_download_is_named(server, folder):
    (file := folder / _standard._IDX_FILES[0]).write_bytes(b"other")
    with pytest.raises(ValueError, match="does not match"):
        sj.datasets.mnist()
    file.unlink()
    with pytest.raises(OSError, match="folder="):
        len(sj.datasets.mnist().train)


def test_unpacked_files_read_and_damaged_ones_are_named(folder):
    packed = folder / _standard._IDX_FILES[0]
    data = gzip.decompress(packed.read_bytes())
    packed.write_bytes(packed.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        sj.datasets.mnist(folder=folder)
    packed.unlink()
    packed.with_suffix("").write_bytes(data)
    assert len(sj.datasets.mnist(folder=folder).train.inputs) == 3
    packed.with_suffix("").write_bytes(data[:-1])
    with pytest.raises(ValueError, match="not a whole IDX file"):
        sj.datasets.mnist(folder=folder)


def test_the_pickled_cifar_is_not_read(tmp_path):
    (tmp_path / "cifar-10-python.tar.gz").touch()
    with pytest.raises(FileNotFoundError, match="pickle"):
        sj.datasets.cifar10(folder=tmp_path)


def test_the_test_files_alone_are_enough(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (*_standard._IDX_FILES[:2], _standard._CIFAR_ARCHIVE):
        (folder / name).unlink()
    (tmp_path / "batch").rename(folder / "test_batch.bin")
    for load, labels in [(sj.datasets.mnist, [7, 8, 9]), (sj.datasets.cifar10, [4])]:
        data = load(folder="~/files")
        assert data.test.labels.tolist() == labels
        with pytest.raises(FileNotFoundError, match=r"train-images|data_batch_1"):
            len(data.train)

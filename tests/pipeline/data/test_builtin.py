"""The public data sets, from small files in their real formats on a local server."""

import gzip
import hashlib
import pickle
import struct
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pytest
from gapscope.pipeline.config.schema import DataConfig
from gapscope.pipeline.data.builtin import SOURCES, SVHN_TEST_FRACTION, fetch
from gapscope.pipeline.data.loading import load_dataset
from gapscope.pipeline.support.errors import UserError
from torchvision import datasets

PIXELS = np.random.default_rng(0).integers(0, 256, (60, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(60) % 10


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def write_idx(folder):
    folder.mkdir(parents=True, exist_ok=True)
    arrays = (PIXELS[:50, 0, :28, :28], LABELS[:50], PIXELS[50:, 0, :28, :28], LABELS[50:])
    for name, array in zip(SOURCES["mnist"].files, arrays, strict=True):
        head = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        (folder / f"{name}.gz").write_bytes(gzip.compress(head + array.astype("u1").tobytes()))
    return sorted(folder.iterdir())


@pytest.fixture
def offline(monkeypatch):
    def refuse(*args, **kwargs):
        raise URLError("Name or service not known")

    monkeypatch.setattr("urllib.request.urlopen", refuse)


@pytest.fixture
def server(tmp_path, monkeypatch):
    folder, served = tmp_path / "served", []
    folder.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            served.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{http.server_port}/"
        yield SimpleNamespace(folder=folder, url=url, served=served)
        http.shutdown()


def serve_idx(reader, server, monkeypatch):
    files = write_idx(server.folder)
    monkeypatch.setattr(reader, "mirrors", [server.url])
    monkeypatch.setattr(reader, "resources", [(file.name, md5(file)) for file in files])
    return files


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist"])
def test_fetches_at_once_download_one_copy_that_torchvision_reads(name, server, root, monkeypatch):
    reader = getattr(datasets, SOURCES[name].torchvision_name)
    serve_idx(reader, server, monkeypatch)
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(fetch, [DataConfig(name)] * 3)) == {root / SOURCES[name].folder}
    # torchvision asks for each file twice: once to follow redirects, and once to read it.
    assert len(server.served) <= 8
    assert not list(root.glob(".*partial*"))
    data = load_dataset(DataConfig(name, standardize=False))
    np.testing.assert_array_equal(data.x[:, 0], reader(root).data)
    np.testing.assert_array_equal(data.y_test, LABELS[50:])


def test_a_broken_download_leaves_nothing_behind(server, root, monkeypatch):
    serve_idx(datasets.MNIST, server, monkeypatch)[-1].write_bytes(b"cut short")
    with pytest.raises(UserError, match="downloading it there failed"):
        fetch(DataConfig("mnist"))
    assert [path for path in root.iterdir() if path.suffix != ".lock"] == []


@pytest.mark.parametrize("name", SOURCES)
def test_without_a_network_the_error_says_what_to_put_where(name, offline, root):
    with pytest.raises(UserError) as error:
        load_dataset(DataConfig(name))
    source = SOURCES[name]
    for words in (*source.files, str(root / source.folder), f"gapscope fetch data={name}"):
        assert words in str(error.value)
    assert "\n" not in str(error.value)


def test_gzipped_files_are_read_without_writing_to_the_root(offline, root):
    write_idx(root / "MNIST/raw")
    before = sorted(root.rglob("*"))
    data = load_dataset(DataConfig("mnist", resize=14, standardize=False))
    np.testing.assert_array_equal(data.x, PIXELS[:50, :1, 1:28:2, 1:28:2])
    assert sorted(root.rglob("*")) == before


def test_a_truncated_file_is_named(offline, root):
    file = write_idx(root / "MNIST/raw")[0]
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(UserError, match=f"{file.name}.*Delete"):
        load_dataset(DataConfig("mnist"))


@pytest.mark.parametrize(("name", "classes"), [("cifar10", 10), ("cifar100", 100)])
def test_cifar_is_unpacked_from_its_archive(name, classes, offline, tmp_path, root, monkeypatch):
    reader = getattr(datasets, name.upper())
    folder = tmp_path / reader.base_folder
    folder.mkdir()

    def write(file, contents):
        (folder / file).write_bytes(pickle.dumps(contents, protocol=2))
        return md5(folder / file)

    key = "labels" if name == "cifar10" else "fine_labels"
    for split, rows in (("train_list", np.arange(50)), ("test_list", np.arange(50, 60))):
        files = [file for file, _ in getattr(reader, split)]
        sums = [
            [file, write(file, {"data": PIXELS[i].reshape(-1, 3072), key: LABELS[i].tolist()})]
            for file, i in zip(files, np.split(rows, len(files)), strict=True)
        ]
        monkeypatch.setattr(reader, split, sums)
    names = [f"class {i}" for i in range(classes)]
    monkeypatch.setitem(
        reader.meta, "md5", write(reader.meta["filename"], {reader.meta["key"]: names})
    )
    root.mkdir()
    with tarfile.open(root / reader.filename, "w:gz") as archive:
        archive.add(folder, folder.name)
    monkeypatch.setattr(reader, "tgz_md5", md5(root / reader.filename))

    data = load_dataset(DataConfig(name))
    mean, deviation = (f(PIXELS[:50], axis=(0, 2, 3), keepdims=True) for f in (np.mean, np.std))
    np.testing.assert_allclose(data.x_test, (PIXELS[50:] - mean) / deviation, atol=1e-6)
    assert data.y.tolist() == LABELS[:50].tolist()
    assert (data.num_outputs, data.classes) == (classes, tuple(names))
    assert data.x.is_contiguous()

    (root / reader.base_folder / reader.test_list[0][0]).write_bytes(b"not the published file")
    with pytest.raises(UserError, match="differs from the published"):
        load_dataset(DataConfig(name, resize=16))


def test_svhn_is_pooled_and_split_with_ten_read_as_zero(server, monkeypatch):
    from scipy.io import savemat

    for split, rows in (("train", slice(45)), ("test", slice(45, 60))):
        file = server.folder / f"{split}_32x32.mat"
        labels = np.where(LABELS[rows], LABELS[rows], 10).astype("u1")[:, None]
        savemat(file, {"X": PIXELS[rows].transpose(2, 3, 1, 0), "y": labels})
        entry = [server.url + file.name, file.name, md5(file)]
        monkeypatch.setitem(datasets.SVHN.split_list, split, entry)
    data = load_dataset(DataConfig("svhn", standardize=False))
    assert (len(data.x), len(data.x_test)) == (42, 18)
    assert 99_289 - round(99_289 * SVHN_TEST_FRACTION) == 70_000
    pairs = zip([*data.x, *data.x_test], [*data.y, *data.y_test], strict=True)
    assert {x.byte().numpy().tobytes(): y.item() for x, y in pairs} == {
        x.tobytes(): y for x, y in zip(PIXELS, LABELS, strict=True)
    }

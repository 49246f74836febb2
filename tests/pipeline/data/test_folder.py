import shutil

import numpy as np
import pytest
from gapscope.pipeline.config.schema import DataConfig
from gapscope.pipeline.data import folder
from gapscope.pipeline.data.loading import identity, load_dataset, refresh
from gapscope.pipeline.support.errors import UserError
from PIL import Image


def save(path, shade, size=(6, 4), mode="L"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, shade).convert(mode).save(path)


def config(path, **keys):
    return DataConfig("folder", path=str(path), standardize=False, **keys)


@pytest.fixture
def pets(tmp_path):
    for i in range(10):
        save(tmp_path / "pets" / ("cat", "dog")[i % 2] / f"{i}.png", i)
    return tmp_path / "pets"


def test_class_folders_alone_get_a_test_set(pets):
    data = load_dataset(config(pets))
    assert (data.x.shape, data.classes) == ((8, 1, 4, 6), ("cat", "dog"))
    assert data.y_test.tolist() == [0, 1]
    assert (data.x[:, 0, 0, 0] % 2 == data.y).all()


def test_an_untidy_folder_is_read_with_labels_matched_by_name(tmp_path):
    top = tmp_path / "my images"
    save(top / "Train/ant/a.PNG", 10, (9, 5), "RGBA")
    save(top / "Train/bee/b.BMP", 20, (40, 40), "P")
    save(top / "Train/cow/deeper/c.TIFF", 30, mode="CMYK")
    save(top / "Train/cow/copy.png", 40)
    Image.fromarray(np.full((3, 3), 50 * 257, np.uint16)).save(top / "Train/cow/z.png")
    save(top / "VAL/Cow/d.png", 40, mode="RGB")
    save(top / "Train/.ipynb_checkpoints/e.png", 1)
    save(top / "Train/ant/.ipynb_checkpoints/f.png", 2)
    for junk in (".DS_Store", "Train/ant/._a.PNG", "Train/ant/notes.txt"):
        (top / junk).write_text("junk")
    data = load_dataset(config(top))
    assert data.x.shape == (4, 3, 32, 32)
    assert data.x.mean((1, 2, 3)).tolist() == [10, 20, 30, 50]
    assert (data.y.tolist(), data.y_test.tolist()) == ([0, 1, 2, 2], [2])
    for note in ("1 training example left out", "1 file passed over", "mixed sizes"):
        assert note in data.description


def test_train_can_be_a_class(pets):
    (pets / "dog").rename(pets / "train")
    assert load_dataset(config(pets)).classes == ("cat", "train")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda top: (top / "eel").mkdir(), "eel holds no images"),
        (lambda top: (top / "cat/bad.jpg").write_text("x"), r"cat.bad\.jpg"),
        (lambda top: (top / "cat/lost.jpg").symlink_to("nowhere"), r"cat.lost\.jpg"),
        (lambda top: shutil.rmtree(top / "dog"), "1 class folder"),
    ],
)
def test_what_is_wrong_with_a_folder_is_named(pets, spoil, message):
    spoil(pets)
    with pytest.raises(UserError, match=message):
        load_dataset(config(pets))


def test_a_test_class_that_training_lacks_is_named(pets, tmp_path):
    shutil.copytree(pets, tmp_path / "split/train")
    save(tmp_path / "split/test/dogs/a.png", 99)
    with pytest.raises(UserError, match="Did you mean 'dog'"):
        load_dataset(config(tmp_path / "split"))


def test_a_copy_is_not_decoded_again_and_an_edit_is(pets, tmp_path, monkeypatch):
    before = identity(config(pets))
    copy = shutil.copytree(pets, tmp_path / "copy")
    with monkeypatch.context() as patch:
        patch.delattr(folder, "_decode")
        assert identity(config(copy)) == before
    save(pets / "cat/0.png", 200)
    refresh()
    assert identity(config(pets)) != before


def test_a_damaged_or_unwritable_cache_changes_nothing(pets, root, tmp_path):
    before = identity(config(pets))
    (stored,) = (root / "decoded").iterdir()
    stored.write_bytes(stored.read_bytes()[:50])
    assert identity(config(shutil.copytree(pets, tmp_path / "b"))) == before
    assert identity(config(shutil.copytree(pets, tmp_path / "c"), root=str(stored))) == before

"""Images in one folder for each class, with or without `train/` and `test/` above them."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

import numpy as np
from PIL import Image, ImageOps

from ...analysis.wording import counted
from ..config.schema import DataConfig, data_root
from ..support.errors import UserError, nearest
from ..support.files import replacing
from .examples import Examples
from .preprocess import check_image_size, split

_MIXED_SIZE = 32
# HEIC and the like are listed so that they are named as unreadable, not passed over.
_IMAGE_NAME = re.compile(r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|p[pgb]m|avif|hei[cf])\Z")
_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")
_GRAY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L")
_CACHE_FORMAT = 1


@dataclass(frozen=True)
class Listing:
    """Image files and their labels. Those from `pool` on are the given test set."""

    files: list[os.DirEntry]
    labels: list[int]
    classes: tuple[str, ...]
    pool: int
    notes: list[str]


def read_folder(config: DataConfig, path: Path) -> Examples:
    listing = list_images(path)
    files = [file.path for file in listing.files]
    x, mixed = _cached_images(files, config.resize, data_root(config) / "decoded")
    y = np.array(listing.labels, dtype=np.int64)
    notes = listing.notes + (["mixed sizes brought to one (data.resize sets it)"] if mixed else [])
    return split(x, y, listing.classes, listing.pool, config.test_fraction, *notes)


def list_images(path: Path) -> Listing:
    splits, notes = _splits(path)
    # macOS spells accents in file names with other code points than Linux does.
    by_split = [{normalize("NFC", f.name): f for f in _folders(part)} for part in splits]
    classes = tuple(sorted(by_split[0]))
    if len(classes) < 2:
        raise UserError(
            f"{splits[0]} holds {counted(len(classes), 'class folder')}. Set data.path to a folder "
            "with the images of each class in a folder of their own, as in PATH/cat/1.jpg and "
            "PATH/dog/2.jpg, or PATH/train/cat/1.jpg and PATH/test/cat/3.jpg."
        )
    if not by_split[-1]:
        raise UserError(
            f"{splits[-1]} holds no class folders, so it gives no labelled test images. Sort them "
            f"into class folders, or set data.path to {splits[0]} to have a test set split off."
        )
    label_of = {name.casefold(): i for i, name in enumerate(classes)}
    label_of |= {name: i for i, name in enumerate(classes)}
    files: list[os.DirEntry] = []
    labels: list[int] = []
    ends = []
    others = sum(entry.is_file() for part in splits for entry in _entries(part))
    for folders in by_split:
        for name, folder in sorted(folders.items()):
            label = label_of.get(name, label_of.get(name.casefold()))
            if label is None:
                raise UserError(
                    f"The test class {folder} has no folder of that name in {splits[0]}. Rename or "
                    f"remove it. {nearest(name, classes)}"
                )
            found = list(_files(folder))
            images = [file for file in found if _IMAGE_NAME.search(file.name.lower())]
            if not images:
                raise UserError(
                    f"The class folder {folder} holds no images. Add some, or remove the folder."
                )
            files += images
            labels += [label] * len(images)
            others += len(found) - len(images)
        ends.append(len(files))
    if others:
        notes.append(f"{counted(others, 'file')} passed over as no image in a class folder")
    return Listing(files, labels, classes, ends[0], notes)


def _splits(path: Path) -> tuple[list[Path], list[str]]:
    """The folder of training classes, then that of test classes if there is one, and notes."""
    folders = _folders(path)
    named = {folder.name.lower(): folder for folder in folders}
    # A `train` with no folders in it is a class, as it is beside `bus` and `car`.
    train = [named[name] for name in _TRAIN if name in named and _folders(named[name])]
    test = [named[name] for name in _TEST if name in named]
    if not train:
        if test and (_folders(test[0]) or any(name in named for name in _TRAIN)):
            raise UserError(
                f"{path} holds {test[0].name}/ but no train/ with class folders in it. Lay the "
                "images out as train/CLASS/IMAGE and test/CLASS/IMAGE."
            )
        return [path], []
    splits = train[:1] + test[:1]
    notes = [f"{folder.name}/ not used" for folder in folders if folder not in splits]
    if test and not test[0].name.lower().startswith("test"):
        notes.append(f"{test[0].name}/ is the test set")
    return splits, notes


def _entries(path: Path | str) -> list[os.DirEntry]:
    junk = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")
    with os.scandir(path) as entries:
        visible = [e for e in entries if not e.name.startswith(".") and e.name not in junk]
    return sorted(visible, key=lambda entry: entry.name)


def _folders(path: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(path) if entry.is_dir()]


def _files(path: Path | str) -> Iterator[os.DirEntry]:
    for entry in _entries(path):
        if entry.is_dir():
            yield from _files(entry.path)
        else:
            yield entry


def _cached_images(files: list[str], size: int | None, cache: Path) -> tuple[np.ndarray, bool]:
    """`_decode`, kept on disk under a hash of the files' contents."""
    digest = hashlib.sha256(repr((_CACHE_FORMAT, size)).encode())
    for file in files:
        try:
            digest.update(hashlib.sha256(Path(file).read_bytes()).digest())
        except OSError as error:
            raise _unreadable(file, error) from error
    stored = cache / f"{digest.hexdigest()[:32]}.npz"
    # The cache only saves time, so a damaged copy or a read-only root is no reason to stop.
    with contextlib.suppress(Exception), stored.open("rb") as stream, np.load(stream) as archive:
        return archive["images"], bool(archive["mixed"])
    images, mixed = _decode(files, size)
    with contextlib.suppress(OSError), replacing(stored, durable=False) as temporary:
        np.savez(temporary, images=images, mixed=mixed)
    return images, mixed


def _decode(files: list[str], size: int | None) -> tuple[np.ndarray, bool]:
    """(images, channels, height, width) uint8, and whether mixed sizes forced a resize.

    There is one channel if every image is gray, and else three.
    """
    images: list[np.ndarray] = []
    for file in files:
        image = _open(file)
        if size is not None:
            image = image.resize((size, size), Image.Resampling.NEAREST)
        pixels = np.atleast_3d(np.asarray(image))
        if not images:
            try:
                check_image_size(len(files), pixels.shape[2], *pixels.shape[:2])
            except UserError:
                if size is not None or all(_open(f).size == image.size for f in files[:20]):
                    raise
                return _decode(files, _MIXED_SIZE)[0], True
        elif pixels.shape[:2] != images[0].shape[:2]:
            return _decode(files, _MIXED_SIZE)[0], True
        images.append(pixels)
    channels = max(pixels.shape[2] for pixels in images)
    out = np.empty((len(images), channels, *images[0].shape[:2]), dtype=np.uint8)
    for slot, pixels in zip(out, images, strict=True):
        slot[:] = pixels.transpose(2, 0, 1)
    return out, False


def _open(file: str) -> Image.Image:
    """An upright 8-bit gray or RGB image, with any transparency laid over white."""
    try:
        with Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
        mode = "L" if image.mode in _GRAY_MODES else "RGB"
        if image.mode.startswith("I;16"):
            # Pillow's own conversion would clip everything above 255.
            return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode in ("I", "F"):
            raise ValueError("32-bit pixels have no fixed range, and belong in data=npz")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == mode else image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise _unreadable(file, error) from error


def _unreadable(file: str, error: Exception) -> UserError:
    return UserError(f"Cannot read the image {file} ({error}). Remove it, or save it again as PNG.")

"""Mounts that refuse modes, times and links, and an operating system without POSIX signals."""

import errno
import os
import signal
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from gapscope.pipeline import extend, load, run
from gapscope.pipeline.cli import main
from gapscope.pipeline.support.errors import UserError
from gapscope.pipeline.support.files import copy_contents
from tiny_runs import TINY

KEYS = [*TINY, "seeds=2", "train.epochs=1", "measures=[]", "device=cpu", "launcher.workers=1"]


def refuse(monkeypatch, number):
    def refused(*arguments, **options):
        raise OSError(number, os.strerror(number))

    for name in ("chmod", "utime", "link", "symlink"):
        monkeypatch.setattr(os, name, refused)


def test_every_command_works_on_a_mount_that_refuses_modes_times_and_links(monkeypatch, tmp_path):
    refuse(monkeypatch, errno.ENOTSUP)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for command in (
        ["run", *KEYS, "probes.along_training=3", "out=a"],
        ["run", *KEYS, "probes.along_training=3", "out=a"],
        ["status", "a"],
        ["ls"],
        ["export", "a", "a.zip"],
        ["gc", "--delete"],
    ):
        assert main(command) == 0, command
    with zipfile.ZipFile("a.zip") as archive:
        archive.extractall("elsewhere")
    assert load("elsewhere/a").summary["mean"].equals(load("a").summary["mean"])


def test_a_folder_is_copied_on_such_a_mount(monkeypatch, write):
    write("from/inner/file", "text")
    refuse(monkeypatch, errno.EPERM)
    copy_contents(Path("from"), Path("new/to"))
    assert Path("new/to/inner/file").read_text() == "text"


def test_windows_is_sent_to_wsl_before_anything_is_written(train, monkeypatch, capsys):
    train()
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.delattr(signal, "SIGUSR2")
    for command in (["run", "out=new"], ["run", "launcher=slurm"], ["extend", "study", "seeds=3"]):
        assert main(command) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert "WSL" in line
    for call in (lambda: run(["out=new"]), lambda: extend("study", ["seeds=3"])):
        with pytest.raises(UserError, match="WSL"):
            call()
    assert not Path("new").exists()

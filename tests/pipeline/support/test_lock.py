import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from gapscope.pipeline.support import lock
from gapscope.pipeline.support.lock import Holder, holder_of, try_claim

LOCK = Path("lock")


def plant(holder, silent_for=0.0):
    LOCK.mkdir(exist_ok=True)
    (LOCK / "1").write_text(json.dumps(asdict(holder)))
    os.utime(LOCK / "1", (time.time() - silent_for,) * 2)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def test_a_lock_is_held_until_it_is_released():
    with try_claim(LOCK):
        assert holder_of(LOCK).pid == os.getpid()
        assert try_claim(LOCK) is None
    assert holder_of(LOCK) is None
    assert try_claim(LOCK) is not None


def test_one_of_many_takes_over_from_a_dead_holder():
    plant(Holder("far"), silent_for=1000)
    with ThreadPoolExecutor(16) as threads:
        assert sum(each is not None for each in threads.map(try_claim, [LOCK] * 64)) == 1


def test_a_holder_on_another_node_lives_as_long_as_its_heartbeat():
    plant(Holder("far", pid=2**22 + 1), silent_for=60)
    assert try_claim(LOCK) is None
    plant(Holder("far", pid=os.getpid()), silent_for=1000)
    assert holder_of(LOCK) is None


def test_a_killed_holder_on_this_node_is_gone_at_once_even_as_a_zombie():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        plant(replace(Holder.this_process(), pid=process.pid), silent_for=1000)
        assert holder_of(LOCK) is not None
        process.kill()
        os.utime(LOCK / "1")
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert holder_of(LOCK) is None


def test_a_process_that_inherited_the_number_is_not_the_holder():
    plant(replace(Holder.this_process(), since=1.0))
    assert holder_of(LOCK) is None


def test_a_requeued_job_takes_over_from_itself_alone():
    plant(Holder("far", job="7_3"))
    assert try_claim(LOCK, "7_4") is None
    assert try_claim(LOCK, "7_3") is not None


def test_the_heart_beats_and_learns_of_a_successor(monkeypatch):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.01)
    with try_claim(LOCK) as held:
        os.utime(LOCK / "1", (5, 5))
        until(lambda: (LOCK / "1").stat().st_mtime > 5)
        assert not held.lost
        (LOCK / "2").touch()
        until(lambda: held.lost)


def test_a_lock_keeps_few_files_and_a_deleted_number_cannot_be_claimed_again(monkeypatch):
    for _ in range(20):
        with try_claim(LOCK):
            pass
    assert len(list(LOCK.iterdir())) <= 4
    with try_claim(LOCK):
        monkeypatch.setattr(lock, "_highest", lambda folder: 3)  # as seen long ago
        assert try_claim(LOCK) is None


def test_a_long_wait_says_who_holds_the_lock(monkeypatch, capsys):
    plant(Holder("far", pid=41, job="7_3"))
    monkeypatch.setattr(lock, "_QUIET_SECONDS", -1)
    monkeypatch.setattr(lock.time, "sleep", lambda seconds: os.utime(LOCK / "1", (0, 0)))
    with lock.wait_for(LOCK):
        assert "Process 41 on far holds it, in SLURM job 7_3" in capsys.readouterr().err


def test_a_copy_of_a_released_lock_is_free_while_its_last_holder_lives(tmp_path):
    with try_claim(tmp_path / "lock"):
        pass
    shutil.copytree(tmp_path / "lock", tmp_path / "copy", copy_function=shutil.copy)
    assert holder_of(tmp_path / "copy") is None


def refused(*arguments, **options):
    raise PermissionError


def test_the_heart_beats_and_the_lock_is_released_where_times_cannot_be_set(monkeypatch):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.01)
    set_times = os.utime
    monkeypatch.setattr(os, "utime", refused)
    with try_claim(LOCK):
        set_times(LOCK / "1", (5, 5))
        until(lambda: (LOCK / "1").stat().st_mtime > 5)
        assert lock.describe(holder_of(LOCK)) == "Another thread of this process holds it."
    assert holder_of(LOCK) is None


def test_a_process_does_not_wait_for_a_claim_of_its_own_that_it_could_not_change(monkeypatch):
    plain = Path.open
    monkeypatch.setattr(os, "utime", refused)
    monkeypatch.setattr(lock, "_NAMING_SECONDS", -1)
    monkeypatch.setattr(
        Path, "open", lambda path, mode, **kw: refused() if "+" in mode else plain(path, mode, **kw)
    )
    with try_claim(LOCK):
        assert try_claim(LOCK) is None
    assert try_claim(LOCK) is not None

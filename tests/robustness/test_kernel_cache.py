"""Whatever happens to the cache's folder, the code that is linked is the code that was built."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
from robustness.scripts import finish, run, start

import poolkit
from poolkit._cpu.targets import TARGETS
from poolkit._ir import cache
from poolkit._native import loader


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("POOLKIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_loaded", {})
    return cache.folder()


def builds(what="kernel"):
    """Whether a new process would have to compile it."""
    built, code = [], f"the code of {what}".encode()
    cache._loaded.clear()
    assert cache.load("a", what, 0, lambda _: built.append(1) or code, lambda _, got: got) == code
    return bool(built)


def test_an_entry_is_built_once_and_is_private(home):
    assert [builds(), builds()] == [True, False]
    assert [path.stat().st_mode & 0o777 for path in (home, *home.iterdir())] == [0o700, 0o600]
    shutil.rmtree(home)
    assert [builds(), builds()] == [True, False]


def test_an_entry_cut_or_altered_at_any_byte_is_rebuilt(home):
    builds()
    (entry,) = home.iterdir()
    good = entry.read_bytes()
    for at in range(len(good)):
        for damaged in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
            entry.write_bytes(damaged)
            assert builds()
    assert not builds()


def test_a_sound_entry_under_anothers_name_is_rebuilt(home):
    assert builds("a") and builds("b")
    first, second = home.iterdir()
    shutil.copy(first, second)
    assert builds("a") != builds("b")


def test_each_instruction_set_has_its_own_entries(home, monkeypatch):
    monkeypatch.setattr(loader, "_place", lambda symbol, code: code)
    for target in TARGETS:
        head = f'target triple = "{target.triple}"\n'
        text = f"{head}define void @{{}}() nounwind {{{{ ret void }}}}"
        loader.load("empty", None, target, text.format)
    assert len(list(home.iterdir())) == len(TARGETS)


def test_another_version_shares_no_entry(home, tmp_path, monkeypatch):
    root = shutil.copytree(Path(poolkit.__file__).parent, tmp_path / "poolkit")
    with (root / "_rules/sums.py").open("a") as source:
        source.write("\n")
    assert builds()
    monkeypatch.setattr(cache, "_GENERATOR", cache._fingerprint(root))
    assert builds()
    monkeypatch.setattr(cache.llvmlite, "__version__", "0.0")
    monkeypatch.setattr(cache, "_GENERATOR", cache._fingerprint(root))
    assert builds()


def test_a_version_whose_source_cannot_be_seen_keeps_off_the_disk(home, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_GENERATOR", cache._fingerprint(tmp_path / "poolkit.zip"))
    assert builds() and not home.exists()


def test_a_read_only_folder_is_still_read(home, monkeypatch):
    def refuse(**_):  # permissions alone would not stop root
        raise OSError(errno.EROFS, "read-only file system")

    builds("old")
    monkeypatch.setattr(cache.tempfile, "mkstemp", refuse)
    assert [builds("old"), builds("new"), builds("new")] == [False, True, True]


@pytest.mark.parametrize("place", [f"{__file__}/under-a-file", "~no-such-user/cache"])
def test_a_folder_that_cannot_be_made_only_costs_time(home, monkeypatch, place):
    monkeypatch.setenv("POOLKIT_CACHE_DIR", place)
    assert builds() and builds()


@pytest.mark.parametrize("flaw", ["writeable", "another user's"])
def test_a_folder_open_to_others_is_not_trusted(home, monkeypatch, flaw):
    builds()
    if flaw == "writeable":
        home.chmod(0o777)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: home.stat().st_uid + 1)
    with pytest.warns(UserWarning, match="set POOLKIT_CACHE_DIR"):
        assert builds()


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRIES", 3), ("MAX_BYTES", 150)])
def test_the_oldest_entries_make_room(home, monkeypatch, limit, value):
    monkeypatch.setattr(cache, limit, value)
    for number in range(6):
        builds(number)
        for path in home.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert len(list(home.iterdir())) == 3
    assert [builds(number) for number in (5, 4, 3, 2)] == [False, False, False, True]


def test_processes_fill_it_at_once_and_a_later_one_compiles_nothing(home, tmp_path):
    code = "[check(window) for window in (2, 3)]"
    for process in [start(tmp_path, code) for _ in range(3)]:
        finish(process)
    assert not list(home.glob("*draft*"))
    run(tmp_path, f"import poolkit._ir.compiler as c; c.to_object = None; {code}")


def test_a_process_killed_while_writing_does_no_harm(home, tmp_path):
    code = "import os; os.replace = lambda *_: os.kill(os.getpid(), 9); check()"
    finish(start(tmp_path, code), -signal.SIGKILL)
    assert len(list(home.glob("*draft*"))) == 1
    run(tmp_path, "check()")


def test_a_full_disk_leaves_nothing_behind(home, tmp_path):
    run(tmp_path, "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (20, 20)); check()")
    assert list(home.iterdir()) == []

import os
from pathlib import Path

import pytest
from spec_texts import snapshot, write, write_spec

from mirgen.backends.cuda import libnvrtc

pytestmark = pytest.mark.usefixtures("instant_compiler")

CACHE = Path("cache")
KEY = "0123456789abcdef" * 4
FOREIGN = {"notes.txt", "sm_80/mine.entry", "sm_80/a.tmp", f"other/{KEY}.entry", "emulator/a.so"}


@pytest.fixture
def entries(mirgen):
    write_spec(Path("spec.py"))
    mirgen("warm spec.py --arch sm_80 --arch sm_89")
    own = sorted(CACHE.rglob("*.entry"))
    for name in FOREIGN:
        age(write(CACHE / name, "not mirgen's"))
    return own


def age(path):
    os.utime(path, (0, 0))
    return path


def test_info_counts_by_target(mirgen, entries):
    write(CACHE / f"emulator/{KEY}.so", "cut")
    shown = mirgen("cache info")
    assert "cache: 5 files" in shown
    assert shown.count("(2 from NVRTC 12.9)") == 2
    assert "(1 damaged)" in shown


def test_verify_names_damage_and_changes_nothing(mirgen, entries):
    assert "4 files" in mirgen("cache verify")
    entries[0].write_bytes(b"")
    entries[1].write_bytes(entries[1].read_bytes()[:-1] + b"!")
    before, errors = snapshot(CACHE), mirgen("cache verify", 1)
    assert [one.name in errors for one in entries] == [True, True, False, False]
    assert snapshot(CACHE) == before


def test_prune_removes_what_is_damaged_stale_or_old(mirgen, entries):
    kept = [age(entries[0]), *entries[2:], write(CACHE / f"sm_89/{KEY}.lock", "")]
    kept.append(write(CACHE / f"sm_89/{KEY}.entry", "mirgen cache entry 2\n"))
    entries[1].write_bytes(b"")
    for name in (f"sm_80/{KEY}.lock", f"emulator/{KEY}.{KEY[:16]}.tmp"):
        age(write(CACHE / name, ""))
    assert "removed 3 files" in mirgen("cache prune")
    assert set(snapshot(CACHE)) == FOREIGN | {str(one.relative_to(CACHE)) for one in kept}
    assert "removed 1 file," in mirgen("cache prune --older-than 30")
    assert not entries[0].exists()


def test_clear_removes_only_what_mirgen_wrote(mirgen, entries):
    write(CACHE / f"emulator/{KEY}.so", "a build")
    assert "removed 5 files" in mirgen("cache clear")
    assert set(snapshot(CACHE)) == FOREIGN
    assert not (CACHE / "sm_89").exists()


def test_no_command_makes_a_cache(mirgen):
    for command in ("info", "prune", "clear"):
        assert "0 files" in mirgen(f"cache {command}")
    assert "there is no cache" in mirgen("cache verify", 1)
    assert "compiles for sm_" in mirgen("doctor")
    assert not CACHE.exists()


def test_doctor_needs_nvrtc_or_else_a_warm_cache(mirgen, monkeypatch):
    monkeypatch.setattr(libnvrtc, "_paths", lambda major: [])
    assert "PROBLEM  NVRTC" in mirgen("doctor", 1)
    monkeypatch.setenv("MIRGEN_NO_COMPILE", "1")
    shown = mirgen("doctor", 1)
    assert "note     NVRTC" in shown
    assert "has no kernel" in shown


def test_doctor_finds_a_cache_that_cannot_be_written(mirgen):
    write(CACHE, "a file, which not even root can put entries in")
    assert "PROBLEM  Cache" in mirgen("doctor", 1)

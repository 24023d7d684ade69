import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import pytest
from folders import DATA

from mirgen import files as cache_lock
from mirgen.backends.cache import cubins as cache
from mirgen.backends.cache import entry as cache_entry
from mirgen.backends.cache.cubins import cache_folder, fetch_cubin, is_cached
from mirgen.backends.cuda.nvrtc import compile_cubin
from mirgen.errors import MirgenError
from mirgen.plan.targets import DEFAULT_TARGET, parse_target

SOURCE = 'extern "C" __global__ void fill(float* p) { *p = 1; }'
LABEL = "fill[hidden=4096]"

# Runs a test's own lines, fetches, and says whether it had to load NVRTC.
CHILD = """
import os, resource, signal, sys
from mirgen.backends.cache.cubins import fetch_cubin
from mirgen.plan.targets import DEFAULT_TARGET

def on_event(name, action):
    sys.addaudithook(lambda event, arguments: event == name and action(*arguments))

def stall(*_):
    print("stalled", flush=True)
    signal.pause()

{prelude}
cubin = fetch_cubin({source!r}, DEFAULT_TARGET, label="fill")
assert cubin.image.startswith(b"\\x7fELF")
print("compiled" if "libnvrtc" in open("/proc/self/maps").read() else "hit")
"""
STALL_BEFORE_RENAME = "on_event('os.rename', stall)"
ANNOUNCE_WAITING = """
announcements = ['waiting']
on_event('fcntl.flock', lambda *_: announcements and print(announcements.pop(), flush=True))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MIRGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("MIRGEN_NO_COMPILE", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """The sources that this process has compiled."""
    sources = []

    def compile_and_note(source, *arguments):
        sources.append(source)
        return compile_cubin(source, *arguments)

    monkeypatch.setattr(cache, "compile_cubin", compile_and_note)
    return sources


@pytest.fixture
def spawn():
    children = []

    def start(prelude=""):
        script = CHILD.format(prelude=prelude, source=SOURCE)
        # -B, or Python's own bytecode cache would trip the hooks on writes and renames.
        command = [sys.executable, "-B", "-c", script]
        pipe = subprocess.PIPE
        children.append(subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


def outcome(child):
    output, errors = child.communicate(timeout=120)
    assert child.returncode == 0, errors
    return output.strip()


def fetch(**keywords):
    return fetch_cubin(SOURCE, DEFAULT_TARGET, label=LABEL, **keywords)


def files(folder, pattern="*"):
    return [path for path in folder.rglob(pattern) if path.is_file()]


def failing_with(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def pretend_nvrtc_is(version, monkeypatch):
    monkeypatch.setattr(cache, "nvrtc_version", lambda target: version)
    monkeypatch.setattr(
        cache, "compile_cubin", lambda *a: attrs.evolve(compile_cubin(*a), nvrtc_version=version)
    )


def test_compiles_once_into_one_file(folder, compiles):
    assert not is_cached(SOURCE, DEFAULT_TARGET)
    assert not folder.exists()
    assert fetch() == fetch() == compile_cubin(SOURCE, DEFAULT_TARGET)
    assert is_cached(SOURCE, parse_target("sm_90"))
    assert len(compiles) == len(files(folder)) == 1


def test_force_compiles_again(folder, compiles):
    assert fetch() == fetch(force=True)
    assert (len(compiles), len(files(folder))) == (2, 1)


def test_another_target_option_source_or_format_is_a_miss(monkeypatch):
    fetch(options=("-DA", "-DB"))
    assert is_cached(SOURCE, DEFAULT_TARGET, ("-DA", "-DB"))
    assert not is_cached(SOURCE, parse_target("sm_80"), ("-DA", "-DB"))
    assert not is_cached(SOURCE, DEFAULT_TARGET, ("-DA -DB",))
    assert not is_cached(SOURCE, DEFAULT_TARGET)
    assert not is_cached(SOURCE + " ", DEFAULT_TARGET, ("-DA", "-DB"))
    monkeypatch.setattr(cache_entry, "FORMAT_VERSION", cache_entry.FORMAT_VERSION + 1)
    assert not is_cached(SOURCE, DEFAULT_TARGET, ("-DA", "-DB"))


def test_a_moved_cache_serves_with_no_nvrtc_and_no_writes(folder, monkeypatch, spawn):
    fetch()
    monkeypatch.setenv("MIRGEN_CACHE_DIR", str(folder.rename(folder.with_name("moved"))))
    # Root ignores permission bits, so any attempt to write ends the process.
    child = spawn("""
on_event('open', lambda path, mode, flags: flags & (os.O_WRONLY | os.O_RDWR) and os._exit(1))
for event in 'os.mkdir', 'os.rename', 'os.remove', 'os.utime':
    on_event(event, lambda *_: os._exit(1))
""")
    assert outcome(child) == "hit"


@pytest.mark.parametrize(
    ("chosen", "xdg", "expected"),
    [
        ("/chosen", "/xdg", "/chosen"),
        ("~/chosen", "", "/home/user/chosen"),
        ("", "/xdg", "/xdg/mirgen"),
        ("", "relative", "/home/user/.cache/mirgen"),
        ("", "", "/home/user/.cache/mirgen"),
    ],
)
def test_where_the_folder_is(chosen, xdg, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.setenv("MIRGEN_CACHE_DIR", chosen)
    monkeypatch.setenv("XDG_CACHE_HOME", xdg)
    assert cache_folder() == Path(expected)


def test_an_entry_is_as_readable_as_any_other_file(folder):
    fetch()
    [entry] = files(folder)
    (folder / "other").touch()
    assert entry.stat().st_mode == (folder / "other").stat().st_mode


def test_every_cut_and_every_flipped_byte_is_caught():
    cubin = compile_cubin(SOURCE, DEFAULT_TARGET)
    good = cache_entry.encode_entry("key", cubin)
    assert cache_entry.decode_entry("key", good) == cubin
    assert cache_entry.decode_entry("another key", good) is None
    for at, byte in enumerate(good):
        flipped = good[:at] + bytes([byte ^ 1]) + good[at + 1 :]
        assert cache_entry.decode_entry("key", flipped) is None
        assert cache_entry.decode_entry("key", good[:at]) is None


@pytest.mark.parametrize("length", [0, 100, -1])
def test_a_damaged_entry_is_rebuilt(length, folder, compiles):
    cubin = fetch()
    [entry] = files(folder)
    entry.write_bytes(entry.read_bytes()[:length])
    assert not is_cached(SOURCE, DEFAULT_TARGET)
    assert fetch() == fetch() == cubin
    assert len(compiles) == 2


def test_a_compile_error_names_the_variant_and_leaves_nothing(folder):
    with pytest.raises(MirgenError, match=r"^broken: does not compile for sm_90a:\n.*\(1\): error"):
        fetch_cubin("nonsense", DEFAULT_TARGET, label="broken")
    assert files(folder) == []


def test_no_compile_refuses_a_miss_and_serves_a_hit(folder, monkeypatch):
    monkeypatch.setenv("MIRGEN_NO_COMPILE", "1")
    with pytest.raises(
        MirgenError, match=r"^fill\[hidden=4096\]: MIRGEN_NO_COMPILE.*--arch sm_90a"
    ):
        fetch()
    assert not folder.exists()
    monkeypatch.setenv("MIRGEN_NO_COMPILE", "0")
    cubin = fetch()
    monkeypatch.setenv("MIRGEN_NO_COMPILE", "1")
    assert fetch() == cubin
    with pytest.raises(MirgenError, match="unset the variable"):
        fetch(force=True)


def test_an_entry_serves_any_driver_of_its_major_version_or_later(monkeypatch):
    pretend_nvrtc_is((12, 9), monkeypatch)
    cubin = fetch()
    pretend_nvrtc_is((14, 0), monkeypatch)
    assert fetch(driver_version=(12, 2)) == fetch(driver_version=(13, 0)) == cubin


def test_an_entry_too_new_for_the_driver_is_rebuilt(monkeypatch):
    pretend_nvrtc_is((13, 0), monkeypatch)
    fetch()
    pretend_nvrtc_is((12, 9), monkeypatch)
    assert fetch().nvrtc_version == (13, 0)
    assert fetch(driver_version=(12, 4)).nvrtc_version == fetch().nvrtc_version == (12, 9)


@pytest.mark.parametrize(
    ("no_compile", "advice"),
    [
        ("0", "`pip install --upgrade nvidia-cuda-nvrtc-cu12`"),
        ("1", "`MIRGEN_NO_COMPILE=0 MIRGEN_NVRTC=12 mirgen warm --force --arch sm_90a`"),
    ],
)
def test_nvrtc_too_new_for_the_driver_names_both_and_the_cure(no_compile, advice, monkeypatch):
    pretend_nvrtc_is((13, 0), monkeypatch)
    fetch()
    monkeypatch.setenv("MIRGEN_NO_COMPILE", no_compile)
    with pytest.raises(MirgenError, match=rf"CUDA 12\.4 .* NVRTC 13\.0.*{advice}"):
        fetch(driver_version=(12, 4))


def test_an_unwritable_cache_compiles_in_memory_and_warns_once(folder):
    folder.touch()  # A file in the folder's place stops root too.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert fetch() == fetch() == compile_cubin(SOURCE, DEFAULT_TARGET)
    [warning] = caught
    assert f"cannot write to its cache {folder}" in str(warning.message)


def test_a_full_disk_leaves_no_part_of_an_entry(folder, spawn):
    child = spawn("resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))")
    output, errors = child.communicate(timeout=120)
    assert output == "compiled\n"
    assert "cannot write to its cache" in errors
    assert files(folder) == []


def test_a_failed_rename_serves_what_was_compiled(folder, monkeypatch):
    monkeypatch.setattr(Path, "replace", failing_with(errno.ESTALE))
    with pytest.warns(RuntimeWarning, match="cannot write to its cache"):
        assert fetch() == compile_cubin(SOURCE, DEFAULT_TARGET)
    assert files(folder) == []


def test_a_rename_that_is_not_yet_visible_serves_what_was_compiled(monkeypatch):
    monkeypatch.setattr(Path, "replace", lambda draft, _: draft.unlink())
    assert fetch() == compile_cubin(SOURCE, DEFAULT_TARGET)


def test_a_file_system_without_locks_still_caches(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing_with(errno.ENOLCK))
    fetch()
    assert is_cached(SOURCE, DEFAULT_TARGET)


def test_threads_share_one_compile(compiles):
    with ThreadPoolExecutor(8) as pool:
        cubins = set(pool.map(lambda _: fetch(), range(8)))
    assert len(cubins) == len(compiles) == 1


def test_eight_processes_with_one_killed_midway(folder, spawn):
    victim = spawn(STALL_BEFORE_RENAME)
    assert victim.stdout.readline() == "stalled\n"
    others = [spawn(ANNOUNCE_WAITING) for _ in range(7)]
    assert [child.stdout.readline() for child in others] == ["waiting\n"] * 7
    assert not is_cached(SOURCE, DEFAULT_TARGET)
    victim.kill()
    assert sorted(map(outcome, others)) == ["compiled"] + ["hit"] * 6
    assert len(files(folder, "*.entry")) == 1
    assert is_cached(SOURCE, DEFAULT_TARGET)


def test_a_stuck_holder_of_the_lock_is_passed_by(folder, spawn, monkeypatch):
    stuck = spawn(STALL_BEFORE_RENAME)
    assert stuck.stdout.readline() == "stalled\n"
    stuck.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(cache_lock, "PATIENCE_SECONDS", 0.1)
    fetch()
    assert is_cached(SOURCE, DEFAULT_TARGET)
    assert files(folder, "*.lock") == []


def test_what_a_killed_process_leaves_is_pruned(folder, spawn, mirgen):
    victim = spawn(STALL_BEFORE_RENAME)
    assert victim.stdout.readline() == "stalled\n"
    victim.kill()
    victim.wait()
    assert sorted(path.suffix for path in files(folder)) == [".lock", ".tmp"]
    assert "removed 0 files" in mirgen("cache prune")
    for path in files(folder):
        os.utime(path, (0, 0))
    mirgen("cache prune")
    assert files(folder) == []


def test_processes_that_meet_a_flipped_bit_rebuild_it_once(folder, spawn):
    fetch()
    [entry] = files(folder)
    contents = bytearray(entry.read_bytes())
    contents[-100] ^= 1
    entry.write_bytes(contents)
    assert sorted(map(outcome, [spawn() for _ in range(3)])) == ["compiled", "hit", "hit"]


def test_a_child_forked_during_a_compile_does_not_keep_the_lock(folder, spawn):
    child = spawn("""
import fcntl
from mirgen.backends.cache.cubins import cache_folder
from mirgen.files import best_effort_lock
with best_effort_lock(path := cache_folder() / 'held.lock'):
    waiter = path.open()
    reader, writer = os.pipe()
    if os.fork() == 0:
        os.close(writer)
        os.read(reader, 1)
        os._exit(0)
fcntl.flock(waiter, fcntl.LOCK_EX | fcntl.LOCK_NB)
""")
    assert outcome(child) == "compiled"


@pytest.mark.parametrize("step", ["write_bytes", "replace"])
def test_clearing_the_cache_during_a_write_loses_only_time(folder, monkeypatch, step):
    real, turns = getattr(Path, step), iter(range(9))

    def after_a_clear(path, argument):
        if next(turns) < 2:
            shutil.rmtree(folder)
        return real(path, argument)

    monkeypatch.setattr(Path, step, after_a_clear)
    fetch_cubin(SOURCE, DEFAULT_TARGET, label="kernel", must_store=True)
    assert is_cached(SOURCE, DEFAULT_TARGET)


def test_an_entry_of_the_first_release_serves(folder, monkeypatch):
    shutil.copytree(DATA / "cache_1", folder, dirs_exist_ok=True)
    monkeypatch.setenv("MIRGEN_NO_COMPILE", "1")
    cubin = fetch_cubin(SOURCE, DEFAULT_TARGET, label=LABEL)
    assert cubin.image.startswith(b"\x7fELF")
    assert list(cubin.resources) == ["fill"]

"""What the operating system knows: a process's time and memory, the page cache and the kind of a file system."""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from fastconv.bench.timing import Sample, timed
from fastconv.errors import SystemFailure

# A child inherits its parent's peak memory, and this process has torch loaded. So a small one starts the command.
_LAUNCHER = """
import json, os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
seconds = time.perf_counter() - started
print("\\n" + json.dumps([status, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)]))
"""
_HOME = Path(__file__).absolute().parents[2]  # From here, `python -m fastconv` is this very package.
_MMAP_THRESHOLD = -3  # An option of mallopt.
_MOST_TOUCHED = 6 << 30
WORK_SECONDS = "work seconds:"  # A command that prints this, and a number, has the rest counted as start-up.


def run_process(*command: object) -> Sample:
    """The whole life of a command, and its peak resident memory, mapped pages included."""
    words = [sys.executable, "-I", "-S", "-c", _LAUNCHER, *map(str, command)]
    result = subprocess.run(words, capture_output=True, text=True, errors="replace", cwd=_HOME, check=False)
    status, seconds, memory = (1, 0, 0) if result.returncode else json.loads(result.stdout.splitlines()[-1])
    if status:
        raise SystemFailure(f"a measured command failed: {(result.stderr.strip() or 'no message').splitlines()[-1]}")
    work = re.search(rf"^{WORK_SECONDS} (\S+)$", result.stdout, re.MULTILINE)
    return Sample(seconds, memory, seconds - float(work[1]) if work else None)


def keep_tensors_off_the_heap() -> None:
    """Has glibc map each large allocation anew, as it does until a program first frees one.

    The heap would remember that fastconv asked for huge pages, and give them to the next contender too.
    """
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_MMAP_THRESHOLD, 128 << 10)


def with_peak_memory(work: Callable[[], object], expected: int) -> Sample:
    """Times `work` in this process, on fresh pages, and finds how far memory grew beyond `expected` bytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = _peak_memory()
    except OSError:
        return timed(work)
    return timed(work)._replace(memory=max(_peak_memory() - before - expected, 0))


def _peak_memory() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def touch_free_memory(size: int) -> None:
    """Uses and frees memory, so that the next contender gets pages that are really there.

    A virtual machine may hand free pages back to its host. Touching those again takes several times as long as
    the work that is measured, and whether a run gets them depends on what ran before it.
    """
    with suppress(OSError, ValueError, AttributeError):  # Outside Linux, the names are unknown.
        size = min(size, _MOST_TOUCHED, os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE // 2)
        with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            ctypes.memset((ctypes.c_char * size).from_buffer(memory), 1, size)


def evict(files: Iterable[Path]) -> None:
    """Drops files from the page cache. It needs no privilege, and leaves everyone else's files alone."""
    for file in files:
        with file.open("rb") as stream:
            os.fdatasync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def preload(files: Iterable[Path]) -> None:
    buffer = bytearray(1 << 20)
    for file in files:
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def file_system(path: Path) -> str:
    """Its type, such as ext4 or tmpfs."""
    found, longest, resolved = "an unknown file system", -1, path.resolve()
    with suppress(OSError):
        for line in Path("/proc/self/mounts").read_text().splitlines():
            _, mount, kind, *_ = line.split()
            if resolved.is_relative_to(mount) and len(mount) >= longest:
                found, longest = kind, len(mount)
    return found


def can_evict(path: Path) -> bool:
    return hasattr(os, "posix_fadvise") and file_system(path) not in ("tmpfs", "ramfs")


def keeps_holes(folder: Path) -> bool:
    probe = folder / "hole"
    with probe.open("wb") as stream:
        stream.truncate(1 << 24)
    blocks = probe.stat().st_blocks
    probe.unlink()
    return blocks < 1 << 10


def cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine()

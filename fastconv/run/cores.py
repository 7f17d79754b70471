"""How many cores this process really has: its affinity, its container's quota, and the ranks that share them."""

from __future__ import annotations

import os
import sys
from functools import cache
from math import ceil, inf
from pathlib import Path

# How launchers tell the number of ranks on this node: torchrun, DeepSpeed, Open MPI, MPICH and Slurm.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
# And which of them this is.
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


@cache
def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """In cores. The strictest limit of this process's control group, in either version, and of those above it."""
    quota = inf
    for line in _words(membership):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        for name in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            folder = root / controllers / name
            limit = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(
                folder / "cpu.cfs_period_us"
            )
            if len(limit) == 2 and limit[0].isdigit():
                quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota


def local_ranks() -> int:
    """How many processes of this job run on this node."""
    for name in _LOCAL_RANKS:
        count = os.environ.get(name, "").partition("(")[0].partition(",")[0]  # Slurm says "8(x2),4".
        if count.isdecimal():
            return max(int(count), 1)
    # A server such as vLLM starts its own ranks, one for each GPU.
    torch = sys.modules.get("torch")
    if torch and torch.distributed.is_available() and torch.distributed.is_initialized():
        ranks: int = torch.distributed.get_world_size()
        return min(ranks, int(torch.cuda.device_count()) or ranks)
    return 1


def local_rank() -> int:
    for name in _LOCAL_RANK:
        if (rank := os.environ.get(name, "")).isdecimal():
            return int(rank)
    return 0


def own_cores() -> int:
    ranks, allowed = local_ranks(), cpu_count()
    is_bound = allowed * ranks <= (os.cpu_count() or allowed)  # The launcher gave each rank cores of its own.
    share = allowed if is_bound else allowed / ranks
    return ceil(min(share, cpu_quota() / ranks))

"""Builds the extension with ninja. Used by setup.py, and by the tests for their emulated build."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

CSRC = Path(__file__).resolve().parent
ARCHITECTURES = (80, 89, 90, 100, 120)

# Contraction would let the instruction set change the bits of a result.
CXX_FLAGS = (
    "-std=c++17",
    "-O3",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=off",
    "-fno-trapping-math",
    "-Wall",
    "-Wextra",
)
NVCC_FLAGS = ("-std=c++17", "-O3", "--fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra")

# Level: vector bytes, compiler flags.
LEVELS = {
    "portable": (16, ()),
    "avx2": (32, ("-mavx2", "-mfma", "-mf16c")),
    "avx512": (
        64,
        ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c", "-mprefer-vector-width=512"),
    ),
}


@dataclass
class Build:
    """A list of compile commands and the link that follows them."""

    folder: Path
    flags: list[str] = field(default_factory=list)
    link_flags: list[str] = field(default_factory=list)
    steps: dict[str, tuple[Path, list[str]]] = field(default_factory=dict)

    def compile(self, source: Path, *flags: str, suffix: str = "") -> None:
        command = [*compiler(), *CXX_FLAGS, f"-I{CSRC}", *self.flags, *flags]
        self.steps[f"{source.parent.name}_{source.stem}{suffix}.o"] = source, command

    def add_cpu(self, *, native_levels: bool = True) -> None:
        """Without `native_levels`, each level keeps its vector width but runs on any CPU."""
        includes = (f"-isystem{path}" for path in (pybind11_include(), sysconfig.get_path("include")))
        self.compile(CSRC / "bindings.cpp", *includes, "-O1")
        for source in sorted(CSRC.glob("*/*.cpp")):
            if source.parent.name != "cuda" and source.name != "kernels.cpp":
                self.compile(source)
        for level, (width, flags) in LEVELS.items():
            if level == "portable" or platform.machine().lower() in ("x86_64", "amd64"):
                defines = (f"-DFASTCONV_LEVEL={level}", f"-DFASTCONV_VECTOR_BYTES={width}")
                target = flags if native_levels else ("-Wno-psabi",)
                self.compile(CSRC / "cpu/kernels.cpp", *defines, *target, suffix=f"_{level}")

    def add_cuda(self, nvcc: str, architectures: list[int], *flags: str) -> None:
        targets = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in architectures]
        targets.append(f"-gencode=arch=compute_{architectures[-1]},code=compute_{architectures[-1]}")
        for source in sorted(CSRC.glob("cuda/*.cu")):
            self.steps[f"cuda_{source.stem}.o"] = source, [nvcc, *NVCC_FLAGS, f"-I{CSRC}", *targets, *flags]
        includes, libraries = toolkit_paths(nvcc)
        for source in sorted(CSRC.glob("cuda/*.cpp")):
            self.compile(source, *(f"-isystem{path}" for path in includes))
        self.link_flags += [*(f"-L{path}" for path in libraries), "-lcudart_static", "-ldl", "-lrt"]
        # A host process has its own CUDA runtime; ours must not be visible to it.
        self.link_flags.append("-Wl,--exclude-libs,ALL")

    def run(self, target: Path) -> None:
        def escaped(text: object) -> str:
            return re.sub(r"([$ :])", r"$\1", str(text))

        def shell(command: list[str]) -> str:
            return shlex.join(command).replace("$", "$$")

        lines = [
            "rule compile\n  command = $run -MD -MF $out.d -c $in -o $out\n  depfile = $out.d\n  deps = gcc",
            "  description = compile $out",
            "rule link\n  command = $run $in $libraries -o $out\n  description = link $out",
        ]
        for name, (source, command) in self.steps.items():
            lines.append(f"build {name}: compile {escaped(source)}\n  run = {shell(command)}")
        shared = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
        lines.append(f"build {escaped(target.resolve())}: link {' '.join(self.steps)}")
        lines.append(f"  run = {shell([*compiler(), *shared, '-pthread'])}\n  libraries = {shell(self.link_flags)}")
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "build.ninja").write_text("\n".join(lines) + "\n")
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        subprocess.run([find_ninja(), "-C", str(self.folder), *jobs], check=True)


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


def find_ninja() -> str:
    ninja = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
    if ninja is None:
        raise SystemExit("fastconv: ninja was not found. Run `pip install ninja`.")
    return ninja


def pybind11_include() -> str:
    import pybind11

    return str(pybind11.get_include())


def find_nvcc() -> str | None:
    """FASTCONV_CUDA=0 builds without CUDA, and FASTCONV_CUDA=1 insists on it."""
    wanted = os.environ.get("FASTCONV_CUDA")
    if wanted == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    nvcc = (home and shutil.which("nvcc", path=f"{home}/bin")) or shutil.which("nvcc")
    if not nvcc and wanted == "1":
        raise SystemExit("fastconv: FASTCONV_CUDA=1, but nvcc is neither on PATH nor under CUDA_HOME.")
    return nvcc or None


def cuda_architectures(nvcc: str) -> list[int]:
    if chosen := os.environ.get("FASTCONV_CUDA_ARCHS"):
        return sorted(map(int, re.findall(r"\d+", chosen)))
    known = subprocess.run([nvcc, "--list-gpu-arch"], capture_output=True, text=True, check=True).stdout.split()
    return [n for n in ARCHITECTURES if f"compute_{n}" in known]


def toolkit_paths(nvcc: str) -> tuple[list[str], list[str]]:
    """Include and library folders. nvcc may be a wrapper script, so ask it instead of following its path."""
    command = [nvcc, "--dryrun", "-c", str(CSRC / "cuda/kernels.cu")]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr

    def folders(variable: str, flag: str) -> list[str]:
        words = shlex.split(" ".join(re.findall(rf"^#\$ {variable}=(.*)", report, re.MULTILINE)))
        return [word[2:] for word in words if word.startswith(flag) and not word.endswith("stubs")]

    return folders("INCLUDES", "-I"), folders("LIBRARIES", "-L")


def build_extension(folder: Path, target: Path) -> None:
    """FASTCONV_STRICT=1 turns warnings, and registers spilled by a CUDA kernel, into errors."""
    strict = os.environ.get("FASTCONV_STRICT") == "1"
    build = Build(folder, ["-Werror"] if strict else [])
    if nvcc := find_nvcc():
        architectures = cuda_architectures(nvcc)
        names = " ".join(f"sm_{n}" for n in architectures)
        print(f"fastconv: building the CPU and CUDA ({names}) back ends", file=sys.stderr)
        build.flags.append(f'-DFASTCONV_CUDA="{names}"')
        checks = ["-Werror=all-warnings", "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error"]
        build.add_cuda(nvcc, architectures, *(checks if strict else []))
    else:
        print("fastconv: no nvcc (or FASTCONV_CUDA=0), so building the CPU back end alone", file=sys.stderr)
    build.add_cpu()
    build.run(target)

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

from ninja import Writer, escape

CSRC = Path(__file__).resolve().parent

# Machine code serves its own and later minor versions. PTX serves all that is later: the oldest is for cards that
# have no machine code, such as a T4, and the newest for cards still to come.
ARCHITECTURES = (80, 89, 90, 100, 120)
OLDEST_PTX = (70, 75)  # The first that the toolkit knows.
OLDEST_TOOLKIT = (11, 8)  # For cudaLaunchKernelEx and the fp8 conversions.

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
        includes = [f"-isystem{path}" for path in (pybind11_include(), sysconfig.get_path("include"))]
        for source in sorted(CSRC.glob("python/*.cpp")):
            self.compile(source, *includes, "-O1")
        for source in sorted(CSRC.glob("*/*.cpp")):
            if source.parent.name not in ("cuda", "python") and source != CSRC / "cpu/kernels.cpp":
                self.compile(source)
        for level, (width, flags) in LEVELS.items():
            if level == "portable" or platform.machine().lower() in ("x86_64", "amd64"):
                defines = (f"-DFASTCONV_LEVEL={level}", f"-DFASTCONV_VECTOR_BYTES={width}")
                target = flags if native_levels else ("-Wno-psabi",)
                self.compile(CSRC / "cpu/kernels.cpp", *defines, *target, suffix=f"_{level}")

    def add_cuda(self, nvcc: str, codes: list[str], *flags: str) -> None:
        """`codes` are nvcc's names: sm_90 for machine code, and compute_90 for PTX."""
        targets = [f"-gencode=arch={code.replace('sm_', 'compute_')},code={code}" for code in codes]
        for source in sorted(CSRC.glob("cuda/*.cu")):
            self.steps[f"cuda_{source.stem}.o"] = source, [nvcc, *NVCC_FLAGS, f"-I{CSRC}", *targets, *flags]
        includes, libraries = toolkit_paths(nvcc)
        for source in sorted(CSRC.glob("cuda/*.cpp")):
            self.compile(source, *(f"-isystem{path}" for path in includes))
        self.link_flags += [*(f"-L{path}" for path in libraries), "-lcudart_static", "-ldl", "-lrt"]
        # A host process has its own CUDA runtime; ours must not be visible to it.
        self.link_flags.append("-Wl,--exclude-libs,ALL")

    def run(self, target: Path) -> None:
        def shell(command: list[str]) -> str:
            return escape(shlex.join(command))

        shared = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
        link = {"run": shell([*compiler(), *shared, "-pthread"]), "libraries": shell(self.link_flags)}
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "build.ninja").open("w") as file:
            ninja = Writer(file)
            ninja.rule("compile", "$run -MD -MF $out.d -c $in -o $out", "compile $out", "$out.d", deps="gcc")
            ninja.rule("link", "$run $in $libraries -o $out", "link $out")
            for name, (source, command) in self.steps.items():
                ninja.build(name, "compile", escape(str(source)), variables={"run": shell(command)})
            ninja.build(escape(str(target.resolve())), "link", list(self.steps), variables=link)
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
    home = os.environ.get("CUDA_HOME")
    nvcc = (home and shutil.which("nvcc", path=f"{home}/bin")) or shutil.which("nvcc")
    obstacle = "FASTCONV_CUDA is 0" if wanted == "0" else why_unusable(nvcc)
    if obstacle is None:
        return nvcc
    if wanted == "1":
        raise SystemExit(f"fastconv: FASTCONV_CUDA is 1, but {obstacle}.")
    print(f"fastconv: building the CPU back end alone, because {obstacle}", file=sys.stderr)
    return None


def why_unusable(nvcc: str | None) -> str | None:
    if not nvcc:
        return "nvcc is neither on PATH nor under CUDA_HOME"
    about = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    release = re.search(r"release (\d+)\.(\d+)", about)
    if release is None:
        return f"{nvcc} does not tell its version"
    if (int(release[1]), int(release[2])) < OLDEST_TOOLKIT:
        return f"{nvcc} is {release[0]}, and {'.'.join(map(str, OLDEST_TOOLKIT))} or later is needed"
    return None


def cuda_codes(nvcc: str) -> list[str]:
    """What to compile for. FASTCONV_CUDA_ARCHS, such as "80 90", chooses the machine code."""
    if chosen := sorted(map(int, re.findall(r"\d+", os.environ.get("FASTCONV_CUDA_ARCHS", "")))):
        return [*(f"sm_{n}" for n in chosen), f"compute_{chosen[-1]}"]
    known = subprocess.run([nvcc, "--list-gpu-arch"], capture_output=True, text=True, check=True).stdout.split()
    built = [n for n in ARCHITECTURES if f"compute_{n}" in known]
    oldest = [f"compute_{n}" for n in OLDEST_PTX if f"compute_{n}" in known][:1]
    return [*(f"sm_{n}" for n in built), *oldest, f"compute_{built[-1]}"]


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
        codes = cuda_codes(nvcc)
        names = " ".join(codes)
        print(f"fastconv: building the CPU and CUDA ({names}) back ends", file=sys.stderr)
        build.flags.append(f'-DFASTCONV_CUDA="{names}"')
        checks = ["-Werror=all-warnings", "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error"]
        build.add_cuda(nvcc, codes, *(checks if strict else []))
    build.add_cpu()
    build.run(target)

#!/usr/bin/env bash
# Builds fastconv in place, then measures, tests and sanitizes it on this machine's GPU. It downloads nothing.
#
#   benchmarks/gpu_check.sh                 every step, the figures first
#   benchmarks/gpu_check.sh loads tests     just these; any of: build kernels loads computed cold tests memcheck
#                                           racecheck peers
#   benchmarks/gpu_check.sh --test-files    lists the files that have GPU tests
#
# Needs nvcc, and a Python with a CUDA build of torch and these packages, with what they depend on:
#
#   packages: torch setuptools pybind11 ninja safetensors typer pytest transformers peft
#
# Install instanttensor beforehand to have it among the loaders. PYTHON names that interpreter, and OUT the folder
# for the logs and figures.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-build/gpu-check}
all=(build kernels loads computed cold tests memcheck racecheck peers)
failed=()

# Each step has a time limit of its own, so that one which hangs or fails costs no other its result. The limits of
# all but `peers` add up to less than ten minutes.
limited() {
  local name=$1 seconds=$2 started=$SECONDS
  shift 2
  echo "== $name"
  # An interrupt first, after which pytest still prints its tracebacks.
  PYTHONUNBUFFERED=1 timeout --signal=INT --kill-after=5 "$seconds" "$@" 2>&1 | tee "$out/$name.log" | tail -n 60
  local status=${PIPESTATUS[0]}
  echo "== $name: exit status $status after $((SECONDS - started)) s"
  [ "$status" = 0 ] || failed+=("$name")
  return "$status"
}

# Without torch's cache each tensor is an allocation of its own, so that leaving it is caught.
sanitized() {
  limited "$1" 55 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
    compute-sanitizer --error-exitcode 1 --kernel-name kns=fastconv --tool "$1" "$python" benchmarks/every_kernel.py
}

# The figures are also saved as JSON, after each section.
measured() {
  local name=$1 seconds=$2
  shift 2
  limited "$name" "$seconds" "$python" -m fastconv bench --save "$out/$name.json" "$@"
}

# The other files import frameworks that are not needed here.
test_files() { grep -rlE --include='test_*.py' '\bbackend[,)]|mark\.gpu' tests | sort; }

step() {
  case $1 in
    build)
      FASTCONV_CUDA=1 FASTCONV_CUDA_ARCHS=$architecture limited build 110 "$python" setup.py -q build_ext --inplace || exit 1
      "$python" -m compileall -q fastconv
      "$python" -m fastconv info
      ;;
    kernels) measured kernels 75 --only gpu-kernels --only gpu-calls ;;
    loads) measured loads 75 --only gpu-load --only gpu-lazy ;;
    computed) measured computed 65 --only gpu-computed ;;
    cold) measured cold 50 --only gpu-cold-load ;;
    tests)
      mapfile -t files < <(test_files)
      limited tests 110 "$python" -m pytest -v --require-gpu --continue-on-collection-errors \
        -m "gpu and not hub" "${files[@]}"
      ;;
    memcheck | racecheck) sanitized "$1" ;;
    peers) measured peers 300 --full --only gpu-kernels ;; # torch.compile starts cold.
  esac
}

if [ "${1-}" = --test-files ]; then
  test_files
  exit
fi
[ $# -gt 0 ] || set -- "${all[@]}"
for name in "$@"; do
  [[ " ${all[*]} " == *" $name "* ]] || {
    echo "$name: choose among ${all[*]}." >&2
    exit 2
  }
done
architecture=$("$python" -c 'import torch; print("%d%d" % torch.cuda.get_device_capability())' 2>/dev/null) || {
  echo "$python has no torch that sees a GPU. Check nvidia-smi, or set PYTHON." >&2
  exit 2
}
mkdir -p "$out"
for name in "$@"; do step "$name"; done

if [ ${#failed[@]} -gt 0 ]; then
  echo "Failed: ${failed[*]}. The logs are in $out." >&2
  exit 1
fi

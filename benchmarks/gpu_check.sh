#!/usr/bin/env bash
# Builds fastconv in place, then tests, sanitizes and measures it on this machine's GPU. It downloads nothing.
#
# Needs nvcc, and a Python with a CUDA build of torch, setuptools, pybind11, ninja, safetensors, typer, pytest,
# transformers and peft. PYTHON names that interpreter, and OUT the folder for the logs and figures.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-build/gpu-check}
mkdir -p "$out"
failed=()

# A step's time limit keeps the whole check under 8 minutes, even if a kernel hangs.
step() {
  local name=$1 seconds=$2 started=$SECONDS
  shift 2
  echo "== $name"
  timeout --kill-after=5 "$seconds" "$@" 2>&1 | tee "$out/$name.log" | tail -n 60
  local status=${PIPESTATUS[0]}
  echo "== $name: exit status $status after $((SECONDS - started)) s"
  [ "$status" = 0 ] || failed+=("$name")
  return "$status"
}

architecture=$("$python" -c 'import torch; print("%d%d" % torch.cuda.get_device_capability())' 2>/dev/null) || {
  echo "$python has no torch that sees a GPU. Check nvidia-smi, or set PYTHON." >&2
  exit 2
}
FASTCONV_CUDA=1 FASTCONV_CUDA_ARCHS=$architecture step build 80 "$python" setup.py -q build_ext --inplace || exit 1
"$python" -m compileall -q fastconv
"$python" -m fastconv info

# Only the files that have GPU tests: the others import frameworks that are not needed here.
mapfile -t files < <(grep -lE 'backend|mark\.gpu' tests/*/test_*.py)
step tests 120 "$python" -m pytest -q -m "gpu and not hub" "${files[@]}"

# Without torch's cache each tensor is an allocation of its own, so that leaving it is caught.
sanitize=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --kernel-name kns=fastconv)
step memcheck 45 "${sanitize[@]}" --tool memcheck "$python" benchmarks/every_kernel.py
step racecheck 45 "${sanitize[@]}" --tool racecheck "$python" benchmarks/every_kernel.py

step bench 170 "$python" -m fastconv bench --full --only gpu-kernels --only gpu-load

if [ ${#failed[@]} -gt 0 ]; then
  echo "Failed: ${failed[*]}. The logs are in $out." >&2
  exit 1
fi

#!/usr/bin/env bash
# Everything that needs a real GPU. It uses no network, and ends within 10 minutes.
#
#   tests/gpu/check.sh BUILD_DIR [--emulated]
#
# pack.sh gathers what it needs to run on another machine. PYTHON names a Python that has PyTorch,
# and GPU_CHECK_LOGS the folder for each check's output. With --emulated the script is rehearsed on
# the emulator, which shows nothing about a GPU.
set -uo pipefail

if [[ $# -lt 1 || $# -gt 2 || ! -x $1/tests/bin/gpu_test || ${2:---emulated} != --emulated ]]; then
  echo "usage: $0 BUILD_DIR [--emulated], with BUILD_DIR built with -DLOCKSTEP_TESTS=ON" >&2
  exit 2
fi
LOCKSTEP_TEST_BUILD=$(cd "$1" && pwd)
LOCKSTEP_TEST_SOURCE=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
export LOCKSTEP_TEST_BUILD LOCKSTEP_TEST_SOURCE
tests=$LOCKSTEP_TEST_BUILD/tests/bin
logs=${GPU_CHECK_LOGS:-$LOCKSTEP_TEST_BUILD/gpu-check}
budget=570
packed=$LOCKSTEP_TEST_BUILD/packed-libraries
[[ -d $packed ]] && export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$packed
PATH+=:${CUDA_HOME:-/usr/local/cuda}/bin  # For compute-sanitizer.

if [[ $# -eq 2 ]]; then
  machine=emulated_forward ops=$tests/gpu_ops_test_emulated lockstep=$tests/lockstep_emulated
  bench_flags=(--rehearse)
else
  machine=real ops=$tests/gpu_ops_test lockstep=$LOCKSTEP_TEST_BUILD/bin/lockstep
  bench_flags=()
fi
if ! reason=$(timeout --kill-after=5 60 "$ops" --gtest_filter=GpuRuntime.AProcessKeepsOneCard 2>&1); then
  printf '%s\ngpu-check: the GPU does not start, so nothing was checked.\n' "$reason" >&2
  exit 1
fi

mkdir -p "$logs"
table=()
failures=0
note() { table+=("$(printf '%-28s %s' "$1" "$2")"); }

# check NAME SECONDS COMMAND...: a command that exits with 77 was skipped, and says why last.
check() {
  local name=$1 limit=$2 log=$logs/${1// /-}.log start=$SECONDS status=124 verdict
  shift 2
  ((limit > budget - SECONDS)) && limit=$((budget - SECONDS))
  echo "gpu-check: $name" >&2
  : >"$log"
  if ((limit > 0)); then
    timeout --kill-after=5 "$limit" "$@" >"$log" 2>&1
    status=$?
  fi
  case $status in
    0) verdict="passed in $((SECONDS - start)) s" ;;
    77) verdict="skipped: $(tail -n 1 "$log")" ;;
    124 | 137) verdict="FAILED: out of time, see $log" ;;
    *) verdict="FAILED: see $log" ;;
  esac
  if [[ $verdict == passed* ]]; then
    grep -q '^\[  SKIPPED \]' "$log" && verdict+=", but with skipped tests: see $log"
    grep -q '^\[  PASSED  \] 0 tests' "$log" && verdict="skipped: no test ran, see $log"
  fi
  [[ $verdict == FAILED* ]] && failures=$((failures + 1))
  note "$name" "$verdict"
}

ranks() { check "$1" "$2" "$tests/gpu_test" "--gtest_filter=Gpu/GpuTraining.$3*/$machine"; }

check "op table and fast kernels" 90 "$ops"
ranks "training parity" 90 OneRank
check "bf16 training" 60 "$tests/gpu_test" "--gtest_filter=Gpu/GpuBf16.*/$machine"
ranks "ranks through the host" 40 Host
ranks "NCCL ranks" 90 Nccl
ranks "a killed NCCL rank" 40 KilledNccl

# Not the runtime's tests, whose failed calls are deliberate.
sanitized='GpuKernels.*:FastKernels.A*:FastKernels.Gradients*:GpuGraph.Replay*'
sanitized+=':*/*pool2d_options:*/where:*/casts'
for tool in memcheck racecheck initcheck; do
  if [[ $machine != real ]]; then
    note "compute-sanitizer $tool" "skipped: it needs a real GPU"
  elif ! command -v compute-sanitizer >/dev/null; then
    note "compute-sanitizer $tool" "skipped: it is not on the PATH"
  else
    check "compute-sanitizer $tool" 40 compute-sanitizer --tool $tool --error-exitcode 1 \
      "$ops" "--gtest_filter=$sanitized"
  fi
done

left=$((budget - SECONDS))
check "benchmark beside PyTorch" $left "${PYTHON:-python3}" \
  "$LOCKSTEP_TEST_SOURCE/tests/peers/compare_gpu.py" "$lockstep" --budget $((left - 10)) \
  ${bench_flags[@]+"${bench_flags[@]}"}

echo
grep '^|' "$logs/benchmark-beside-PyTorch.log" && echo
if [[ $machine == real ]]; then
  nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null
else
  echo "Rehearsed on the emulator: no GPU was used."
fi
printf '%s\n' "${table[@]}"
((failures == 0))

#!/usr/bin/env bash
# For `./dev windows`: check.sh ZIP unpacks the zip and tests it under Wine. The tests that start
# processes are Linux's own, from build/, which find a script that runs the Windows program in the
# place of each. With ARGS, those go to ctest and choose the tests; nothing else is run.
set -euo pipefail
script=$(realpath "${BASH_SOURCE[0]}")
cd "$(dirname "$script")/../.."
PATH=$PATH:/usr/sbin:/sbin

# Wine's server opens the sockets of all its programs, so everything runs in one network of its own.
if [[ -z ${WINDOWS_TEST_HAS_NETWORK:-} ]] && unshare -Urn ip link add one type veth peer name two; then
  WINDOWS_TEST_HAS_NETWORK=1 exec unshare -Urn "$script" "$@"
elif [[ -n ${WINDOWS_TEST_HAS_NETWORK:-} ]]; then
  ip link add one type veth peer name two
  ip address add 10.0.0.1/24 dev one
  for link in lo one two; do ip link set $link up; done
fi

scratch=$(mktemp -d)
export WINEPREFIX=$scratch/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe=' LC_ALL=C.UTF-8
unset DISPLAY WAYLAND_DISPLAY WINEPATH
trap 'wineserver --kill || true; wineserver --wait; rm -rf "$scratch"' EXIT
mkdir "$WINEPREFIX" "$scratch/Program Files"
wineserver --persistent
wineboot --init >/dev/null 2>&1

(cd "$scratch/Program Files" && cmake -E tar xf "$1")
shift
unpacked=$(echo "$scratch/Program Files"/*)
mkdir -p "$unpacked/tests/bin"
cp build/windows/tests/bin/*.exe "$unpacked/tests/bin"
for program in "$unpacked"/{bin,tests/bin}/*.exe; do
  # shellcheck disable=SC2016  # For that script to expand.
  printf '#!/bin/sh\nexec wine "$0.exe" "$@"\n' >"${program%.exe}"
  chmod +x "${program%.exe}"
done
export LOCKSTEP_TEST_BUILD=$unpacked

borrow() { ctest --test-dir build --parallel 2 --output-on-failure --no-tests=error "$@"; }
if (($#)); then
  borrow "$@"
  exit
fi
code=0
for suite in system_test ops_test tensor_test nn_test; do
  "$unpacked/tests/bin/$suite" --gtest_brief=1 </dev/null || code=1
done
build/tests/bin/windows_test || code=1
# Left out: 64 ranks take Wine long, it has no limit on a file's size, and its process ids are its own.
borrow -R '^(Checkpoint|PinnedBits|Dist/OverTransport|Lessons|DataCommands|PictureRuns|PredictText)\.' \
  -E 'SixtyFour|AFullDisk|EverySurvivorNames' || code=1
exit $code

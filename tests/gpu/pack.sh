#!/usr/bin/env bash
# Copies all that check.sh needs into a new folder, for a machine with a GPU but no compiler.
#
#   tests/gpu/pack.sh BUILD_DIR FOLDER     # and there: FOLDER/tests/gpu/check.sh FOLDER/build
set -euo pipefail

if [[ $# -ne 2 || ! -x $1/tests/bin/gpu_test || -e $2 ]]; then
  echo "usage: $0 BUILD_DIR NEW_FOLDER, with BUILD_DIR built with -DLOCKSTEP_TESTS=ON" >&2
  exit 2
fi
build=$(cd "$1" && pwd)
mkdir -p "$2/build/packed-libraries"
folder=$(cd "$2" && pwd)
programs=(bin/lockstep tests/bin/{gpu_test,gpu_ops_test,gpu_rank})

cd "$(dirname "${BASH_SOURCE[0]}")/../.."
cp -r --parents tests/gpu/check.sh tests/fixtures/{*.safetensors,gpt} tests/peers/*.py "$folder"
cd "$build"
cp --parents "${programs[@]}" "$folder/build"
# Not the C and C++ runtimes: the driver and Python need the machine's own.
ldd "${programs[@]}" |
  awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so/ { print $3 }' | sort -u |
  xargs -r cp -t "$folder/build/packed-libraries"
echo "Copy $folder to the machine, and run in it: tests/gpu/check.sh build"

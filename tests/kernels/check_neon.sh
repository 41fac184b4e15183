#!/usr/bin/env bash
# Runs the op table with NEON, under emulation. It takes a few minutes, so it is not part of CI.
# Needs Debian's g++-aarch64-linux-gnu and qemu-user, and a configured build/ for its include tree.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
out=build/neon
gtest=/usr/src/googletest/googletest
mkdir -p $out/include
ln -sf /usr/include/fmt /usr/include/nlohmann $out/include/

# The host's libraries are for x86, so fmt and GoogleTest come in as source.
compile() {
  local name=$1 level=$2
  shift 2
  printf '#include "%s"\n' "$@" >$out/"$name".cpp
  aarch64-linux-gnu-g++ -std=c++20 "$level" -ffp-contract=off -c $out/"$name".cpp -o $out/"$name".o \
    -I. -Ibuild/include -isystem $out/include -isystem /usr/include/eigen3 -I$gtest -I$gtest/include \
    -DFMT_HEADER_ONLY -DLOCKSTEP_VARIANT=baseline -DEIGEN_FAST_MATH=0 -DLOCKSTEP_SOURCE_DIR="\"$PWD\""
}
compile vector -O2 kernels/cpu/vector/*.cpp
compile rest -O0 kernels/{.,detail,cpu}/*.cpp kernels/os/{file,process,system}.cpp kernels/cuda/absent.cpp tensor/{.,*}/*.cpp \
  autograd/{.,ops}/*.cpp nn/*.cpp
compile tests -O0 tests/ops/*.cpp tests/support/{expect,files}.cpp src/gtest-all.cc src/gtest_main.cc
aarch64-linux-gnu-g++ -static $out/*.o -o $out/ops_test
qemu-aarch64 $out/ops_test --gtest_brief=1

#!/usr/bin/env bash
# For `./dev neon`: builds pinned_bits for 64-bit Arm, and runs it under emulation. With --ops, the
# op table follows. Needs Debian's g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
out=build/neon
gtest=/usr/src/googletest/googletest
mkdir -p $out/include/lockstep
ln -sf /usr/include/{fmt,nlohmann,zlib.h,zconf.h} $out/include/
ln -sf "$PWD"/{kernels,tensor,autograd,nn,dist} $out/include/lockstep/

# compile NAME LEVEL SOURCE...: as one unit. The host's libraries are for x86, so fmt and GoogleTest
# come in as source.
compile() {
  local name=$1 level=$2
  shift 2
  printf '#include "%s"\n' "$@" >$out/"$name".cpp
  aarch64-linux-gnu-g++ -std=c++20 "$level" -w -ffp-contract=off -ffunction-sections \
    -c $out/"$name".cpp -o $out/"$name".o -I. -isystem $out/include -isystem /usr/include/eigen3 \
    -I$gtest -I$gtest/include -DFMT_HEADER_ONLY -DLOCKSTEP_VARIANT=baseline -DEIGEN_FAST_MATH=0 \
    -DLOCKSTEP_VERSION='"neon"' -DLOCKSTEP_SOURCE_DIR="\"$PWD\""
}

# link_and_run NAME ARGS...
link_and_run() {
  local name=$1
  shift
  aarch64-linux-gnu-g++ -static -Wl,--gc-sections,--no-warnings $out/{vector,core,"$name"}.o -o $out/"$name"
  qemu-aarch64 $out/"$name" "$@"
}

dist=(dist/backends/mpi_absent.cpp)
for source in dist/*/*.cpp dist/os/posix/*.cpp; do
  if [[ $source != dist/backends/mpi* ]]; then dist+=("$source"); fi
done

compile pinned_bits -O0 "${dist[@]}" tests/kernels/pinned_bits.cpp apps/models/language/key_value_cache.cpp &
compile vector -O2 kernels/cpu/vector/*.cpp
compile core -O0 kernels/{.,detail,cpu,os/posix}/*.cpp \
  kernels/cuda/absent.cpp tensor/{.,*}/*.cpp autograd/{.,*}/*.cpp nn/{.,detail,functional}/*.cpp \
  nn/data/{dataset,loader,detail/*}.cpp tests/kernels/plain_crc32.cpp
wait $!
link_and_run pinned_bits

if [[ ${1:-} == --ops ]]; then
  compile ops -O0 tests/ops/*.cpp tests/support/{expect,files}.cpp src/gtest-all.cc src/gtest_main.cc
  link_and_run ops --gtest_brief=1
fi

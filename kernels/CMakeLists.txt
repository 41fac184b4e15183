lockstep_sources(lockstep_core *.cpp detail/*.cpp cpu/*.cpp os/${LOCKSTEP_SYSTEM}/*.cpp)
# At -O2, GCC vectorizes only loops whose length it knows.
if(NOT LOCKSTEP_DEMO AND NOT MSVC)
  set_source_files_properties(cpu/strided.cpp cpu/indexing.cpp DIRECTORY ${PROJECT_SOURCE_DIR}
                              PROPERTIES COMPILE_OPTIONS -ftree-vectorize)
endif()

# cpu/vector/ is compiled once per instruction set. Each copy has its own namespace, and its own
# name for Eigen's, so that the linker cannot hand one variant's inline function to another.
set(objects "")
macro(lockstep_cpu_variant name)
  add_library(lockstep_${name} OBJECT)
  lockstep_sources(lockstep_${name} cpu/vector/*.cpp)
  target_include_directories(lockstep_${name} PRIVATE ${LOCKSTEP_INCLUDE_DIR})
  target_link_libraries(lockstep_${name} PRIVATE ${LOCKSTEP_EIGEN})
  target_compile_definitions(lockstep_${name} PRIVATE
    LOCKSTEP_VARIANT=${name} Eigen=Eigen_lockstep_${name} EIGEN_FAST_MATH=0 EIGEN_NO_IO)
  target_compile_options(lockstep_${name} PRIVATE -O2 ${ARGN}
                         $<$<NOT:$<BOOL:${MSVC}>>:-Wno-ignored-attributes>)
  # Each variant takes minutes to compile with UBSan, and one has all of the source.
  if(LOCKSTEP_SANITIZE MATCHES undefined AND NOT ${name} STREQUAL baseline)
    target_compile_options(lockstep_${name} PRIVATE -fno-sanitize=undefined)
  endif()
  list(APPEND objects $<TARGET_OBJECTS:lockstep_${name}>)
endmacro()

lockstep_cpu_variant(baseline)
set(variants "")
# Exact mode needs fused multiply-adds, which only Arm's baseline has. The demo has no exact mode.
if(NOT LOCKSTEP_DEMO AND NOT CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # The portable build tries the lanes of a compiler without vector extensions on this one.
  lockstep_cpu_variant(fused -DLOCKSTEP_EMULATE_FMA
                       $<$<BOOL:${LOCKSTEP_PORTABLE}>:-DLOCKSTEP_PLAIN_LANES>)
  list(APPEND variants LOCKSTEP_FUSED_VARIANT)
endif()
if(LOCKSTEP_AVX AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  if(MSVC)
    lockstep_cpu_variant(avx2 /arch:AVX2 -D__FMA__)
    lockstep_cpu_variant(avx512 /arch:AVX512 -D__FMA__)
  else()
    lockstep_cpu_variant(avx2 -mavx2 -mfma)
    # GCC 12 warns of the deliberately undefined vectors in its own AVX-512 headers.
    lockstep_cpu_variant(avx512 -mavx512f -mavx512dq -mfma
                         $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> -Wno-uninitialized)
  endif()
  list(APPEND variants LOCKSTEP_X86_VARIANTS)
endif()
if(variants)
  set_source_files_properties(cpu/backend.cpp DIRECTORY ${PROJECT_SOURCE_DIR}
                              PROPERTIES COMPILE_DEFINITIONS "${variants}")
endif()
set(LOCKSTEP_CPU_OBJECTS ${objects} PARENT_SCOPE)

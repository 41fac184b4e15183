# Gives the library its GPU code: the CUDA back end if there is a toolkit, and else a stand-in that
# says so. Only the static CUDA runtime is linked, which starts without a driver; cuBLAS and NCCL
# are loaded when first used.

set(cuda_dir ${PROJECT_SOURCE_DIR}/kernels/cuda)
set(LOCKSTEP_HAS_CUDA OFF)
if(LOCKSTEP_CUDA)
  find_package(CUDAToolkit 12 QUIET)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE AND TARGET CUDA::cublas)
    set(LOCKSTEP_HAS_CUDA ON)
  endif()
endif()
if(NOT LOCKSTEP_HAS_CUDA)
  message(STATUS "Lockstep: CPU only (GPUs need LOCKSTEP_CUDA=ON and CUDA 12 or newer, with cuBLAS)")
  target_sources(lockstep PRIVATE ${cuda_dir}/absent.cpp)
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
# Machine code for each generation that the toolkit knows, and PTX for those after it. Every entry
# adds to the build time: -DCMAKE_CUDA_ARCHITECTURES=90 builds for one.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  if(CUDAToolkit_VERSION_MAJOR LESS 13)
    set(CMAKE_CUDA_ARCHITECTURES 60-real 70-real 80-real 90)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  endif()
endif()
enable_language(CUDA)
# CMake before 3.25.2 does not know how to ask nvcc for C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

add_library(lockstep_cuda OBJECT ${cuda_dir}/blas.cpp ${cuda_dir}/gate.cpp ${cuda_dir}/runtime.cpp
                                 ${PROJECT_SOURCE_DIR}/kernels/os/shared_library.cpp)
lockstep_sources(lockstep_cuda ${cuda_dir}/*.cu)
set_target_properties(lockstep_cuda PROPERTIES CUDA_STANDARD 20 UNITY_BUILD OFF)
target_link_libraries(lockstep_cuda PRIVATE lockstep_internal)
target_include_directories(lockstep_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
# As on the CPU, a product and a sum fuse only where the source says so.
set(cuda_options --fmad=false)
if(LOCKSTEP_WERROR)
  list(APPEND cuda_options -Werror=all-warnings)
endif()
target_compile_options(lockstep_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")

find_path(LOCKSTEP_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_ROOT
          PATH_SUFFIXES include)
find_library(LOCKSTEP_NCCL_LIBRARY NAMES nccl libnccl.so.2
             HINTS ${CUDAToolkit_LIBRARY_DIR} ENV NCCL_ROOT PATH_SUFFIXES lib)
if(LOCKSTEP_NCCL_INCLUDE_DIR)
  target_sources(lockstep_cuda PRIVATE ${cuda_dir}/nccl.cpp)
  target_include_directories(lockstep_cuda SYSTEM PRIVATE ${LOCKSTEP_NCCL_INCLUDE_DIR})
  set(nccl_status "with NCCL")
else()
  target_sources(lockstep_cuda PRIVATE ${cuda_dir}/nccl_absent.cpp)
  set(nccl_status "without NCCL, as nccl.h was not found")
endif()
set(nccl_folder ${CUDAToolkit_LIBRARY_DIR})
if(LOCKSTEP_NCCL_LIBRARY)
  get_filename_component(nccl_folder ${LOCKSTEP_NCCL_LIBRARY} DIRECTORY)
endif()
set_source_files_properties(${PROJECT_SOURCE_DIR}/kernels/os/shared_library.cpp PROPERTIES COMPILE_DEFINITIONS
  "LOCKSTEP_CUBLAS_FOLDER=\"${CUDAToolkit_LIBRARY_DIR}\";LOCKSTEP_NCCL_FOLDER=\"${nccl_folder}\"")

# As plain objects, so that a project which links the library need not enable CUDA itself.
target_sources(lockstep PRIVATE $<TARGET_OBJECTS:lockstep_cuda>)
set_target_properties(lockstep PROPERTIES LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY None)
get_target_property(cudart CUDA::cudart_static IMPORTED_LOCATION)
target_link_libraries(lockstep PRIVATE ${cudart} ${CMAKE_DL_LIBS} rt)
message(STATUS "Lockstep: CUDA ${CUDAToolkit_VERSION} for ${CMAKE_CUDA_ARCHITECTURES}, ${nccl_status}")

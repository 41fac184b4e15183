target_sources(lockstep PRIVATE ${PROJECT_SOURCE_DIR}/kernels/cuda/absent.cpp)

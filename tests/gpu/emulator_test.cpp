// The emulator catches what it claims to catch. Each bug runs in a process of its own.
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <cublasLt.h>
#include <cudnn.h>
#include "lockstep/kernels/cuda/fast/instructions.cuh"

namespace {

class EmulatorDeathTest : public testing::Test {
 protected:
  void SetUp() override {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    ASSERT_EQ(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, 0), cudaSuccess);
    ASSERT_EQ(cudaMalloc(reinterpret_cast<void**>(&data_), 64 * sizeof(float)), cudaSuccess);
  }

  void run(void (*kernel)(float*), float* data, size_t shared_bytes = 0) const {
    const cudaLaunchConfig_t config{1, 64, shared_bytes, stream_};
    ASSERT_EQ(cudaLaunchKernelEx(&config, kernel, data), cudaSuccess);
    ASSERT_EQ(cudaStreamSynchronize(stream_), cudaSuccess);
  }

  cudaStream_t stream_ = nullptr;
  float* data_ = nullptr;
};

TEST_F(EmulatorDeathTest, TheHostCannotTouchDeviceMemory) {
  run([](float* x) { x[threadIdx.x] = 1; }, data_);
  EXPECT_DEATH(*static_cast<volatile float*>(data_) = 2, "");
}

TEST_F(EmulatorDeathTest, AKernelCannotBeGivenHostMemory) {
  float host[64];
  EXPECT_DEATH(run([](float*) {}, host), "not within device or pinned memory");
}

TEST_F(EmulatorDeathTest, NorCanItBeGivenHostMemoryInAStruct) {
#if !__has_builtin(__builtin_clear_padding)
  GTEST_SKIP() << "this compiler cannot tell a struct's members from its padding";
#endif
  struct Operands {
    float *device, *host;
  };
  float host[64];
  const cudaLaunchConfig_t config{1, 64, 0, stream_};
  void (*kernel)(Operands) = [](Operands) {};
  EXPECT_DEATH(cudaLaunchKernelEx(&config, kernel, Operands{data_, host}),
               "host pointer at byte 8");
}

TEST_F(EmulatorDeathTest, AWriteBeyondAnAllocationIsSeen) {
  EXPECT_DEATH(run([](float* x) { x[threadIdx.x + 1] = 1; }, data_),
               "beyond the end|use-after-poison");
}

TEST_F(EmulatorDeathTest, AllThreadsMustReachABarrierOrShuffle) {
  const auto barrier = [](float*) {
    if (threadIdx.x < 32) __syncthreads();
  };
  const auto shuffle = [](float*) {
    if (threadIdx.x < 16) __shfl_xor_sync(0xFFFFFFFF, 0, 1);
  };
  EXPECT_DEATH(run(barrier, data_), "not all threads");
  EXPECT_DEATH(run(shuffle, data_), "not all 32 lanes");
}

namespace gpu = lockstep::kernels::cuda;
using lockstep::kernels::BFloat16;

BFloat16* shared_halves() { return static_cast<BFloat16*>(gpu::dynamic_shared_memory()); }

TEST_F(EmulatorDeathTest, ABackgroundCopyArrivesOnlyWhenItIsWaitedFor) {
  const auto copy = [](float* x) {
    if (threadIdx.x > 0) return;
    auto* shared = static_cast<float*>(gpu::dynamic_shared_memory());
    x[0] = 1;
    gpu::start_copy(shared, x, true);
    gpu::commit_copies();
    gpu::wait_for_copies<1>();
    EXPECT_NE(*shared, 1);
    gpu::wait_for_copies<0>();
    EXPECT_EQ(*shared, 1);
  };
  run(copy, data_, 16);
  EXPECT_DEATH(run([](float* x) { gpu::start_copy(shared_halves(), x, true); }, data_, 16),
               "never waited for");
}

TEST_F(EmulatorDeathTest, TilesMustBeAlignedAndWithinSharedMemory) {
  EXPECT_DEATH(run([](float* x) { gpu::start_copy(shared_halves(), x + 1, true); }, data_, 16),
               "misaligned source");
  EXPECT_DEATH(run([](float*) { gpu::load_squares(shared_halves() + 4); }, data_, 32),
               "misaligned address");
  EXPECT_DEATH(run([](float*) { gpu::load_squares(shared_halves() + 16); }, data_, 32),
               "beyond the launch's");
}

TEST_F(EmulatorDeathTest, MoreThan48KibOfSharedMemoryMustBeAskedFor) {
  void (*kernel)(float*) = [](float* x) { *x = 48; };
  const cudaLaunchConfig_t config{1, 64, 49 << 10, stream_};
  constexpr auto kLimit = cudaFuncAttributeMaxDynamicSharedMemorySize;
  EXPECT_EQ(cudaLaunchKernelEx(&config, kernel, data_), cudaErrorInvalidValue);
  EXPECT_EQ(cudaFuncSetAttribute(kernel, kLimit, 100 << 10), cudaErrorInvalidValue);
  EXPECT_EQ(cudaFuncSetAttribute(kernel, kLimit, 49 << 10), cudaSuccess);
  run(kernel, data_, 49 << 10);
}

TEST_F(EmulatorDeathTest, TheLibrariesRefuseBadDescriptors) {
  cublasLtMatrixLayout_t layout = nullptr;
  EXPECT_EQ(cublasLtMatrixLayoutCreate(&layout, CUDA_R_16BF, 9, 2, 8), CUBLAS_STATUS_INVALID_VALUE);
  cudnnBackendDescriptor_t tensor = nullptr;
  ASSERT_EQ(cudnnBackendCreateDescriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR, &tensor),
            CUDNN_STATUS_SUCCESS);
  EXPECT_EQ(cudnnBackendFinalize(tensor), CUDNN_STATUS_BAD_PARAM);
  cudnnBackendDestroyDescriptor(tensor);
}

}  // namespace

// The emulator catches what it claims to catch. Each bug runs in a process of its own.
#include <cuda_runtime.h>
#include <gtest/gtest.h>

namespace {

class EmulatorDeathTest : public testing::Test {
 protected:
  void SetUp() override {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    ASSERT_EQ(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, 0), cudaSuccess);
    ASSERT_EQ(cudaMalloc(reinterpret_cast<void**>(&data_), 64 * sizeof(float)), cudaSuccess);
  }

  void run(void (*kernel)(float*), float* data) const {
    const cudaLaunchConfig_t config{1, 64, stream_};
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
  const cudaLaunchConfig_t config{1, 64, stream_};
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

}  // namespace

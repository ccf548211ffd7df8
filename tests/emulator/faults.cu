// Kernels with planted faults, which show that the emulator catches each kind.
#include "launch.cuh"

namespace iq {
namespace {

enum Fault {
  kNone,
  kReadsAheadWithoutBarrier,
  kReadsBehindWithoutBarrier,
  kBarrierInBranch,
  kShuffleInBranch,
  kMisalignedVector,
  kUnwrittenShared,
};

struct Faulty {
  IqContext context;
  IqTensor values;  // one float32 for each thread
  int64_t fault, blocks, threads, shared_bytes, opt_in;
};

// Each thread takes the value of the one a warp ahead or behind; the end warp keeps its own.
__global__ void rotate(const Faulty arguments) {
  const int64_t fault = arguments.fault;
  const int i = threadIdx.x;
  float* const values = row_of(arguments.values, 0);
  float* const shared = static_cast<float*>(shared_memory());
  if (fault != kUnwrittenShared) shared[i] = values[i];
  if (fault == kBarrierInBranch && i < kWarp) __syncthreads();
  if (fault == kShuffleInBranch && i % 2) __syncwarp();
  if (fault == kMisalignedVector) values[i] = reinterpret_cast<const float4*>(shared + 1)->x;
  if (fault != kReadsAheadWithoutBarrier && fault != kReadsBehindWithoutBarrier) __syncthreads();
  const int source = fault == kReadsBehindWithoutBarrier ? i - kWarp : i + kWarp;
  const bool exists = source >= 0 && source < int(blockDim.x);
  values[i] = shared[exists ? source : i];
}

}  // namespace

IQ_EXPORT Failure iq_rotate(const Faulty* call) {
  if (call->opt_in) {
    return launch(call->context, rotate, call->blocks, call->threads, call->shared_bytes, *call);
  }
  IQ_TRY(enter(call->context));
  const cudaLaunchConfig_t config = {dim3(call->blocks), dim3(call->threads),
                                     size_t(call->shared_bytes), nullptr};
  return check(cudaLaunchKernelEx(&config, rotate, *call));
}

}  // namespace iq

// What every kernel builds on: element types, warp reductions and activations.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math.h>

#include "sequence.h"

#define IQ_DEVICE __device__ __forceinline__

namespace iq {

// The only code that needs nvcc. The tests' emulator has its own version of these three.
#ifdef __CUDACC__
IQ_DEVICE void* shared_memory() {
  extern __shared__ float4 dynamic_shared[];
  return dynamic_shared;
}

IQ_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

IQ_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr float kLog2E = 1.4426950408889634f;

template <class Int>
IQ_INLINE constexpr Int ceil_div(Int n, int divisor) {
  return (n + divisor - 1) / divisor;
}

template <class Int>
IQ_INLINE constexpr Int round_up(Int n, int multiple) {
  return ceil_div(n, multiple) * multiple;
}

IQ_DEVICE int lane_index() { return threadIdx.x % kWarp; }
IQ_DEVICE int warp_index() { return threadIdx.x / kWarp; }
IQ_DEVICE int warp_count() { return blockDim.x / kWarp; }

IQ_DEVICE float to_float(float x) { return x; }
IQ_DEVICE float to_float(__nv_bfloat16 x) { return __bfloat162float(x); }
IQ_DEVICE float to_float(__half x) { return __half2float(x); }

IQ_DEVICE void store(float* target, float x) { *target = x; }
IQ_DEVICE void store(__nv_bfloat16* target, float x) { *target = __float2bfloat16_rn(x); }
IQ_DEVICE void store(__half* target, float x) { *target = __float2half_rn(x); }

// An element of a tensor whose dtype is known only at run time; zero if the tensor is absent.
IQ_DEVICE float read(const IqTensor& tensor, int64_t row, int64_t column = 0) {
  if (!tensor.data) return 0.0f;
  if (tensor.dtype == IQ_FLOAT32) return row_of<float>(tensor, row)[column];
  if (tensor.dtype == IQ_BFLOAT16) return to_float(row_of<__nv_bfloat16>(tensor, row)[column]);
  return to_float(row_of<__half>(tensor, row)[column]);
}

IQ_DEVICE void write(const IqTensor& tensor, int64_t row, int64_t column, float x) {
  if (!tensor.data) return;
  if (tensor.dtype == IQ_FLOAT32) return store(row_of<float>(tensor, row) + column, x);
  if (tensor.dtype == IQ_BFLOAT16) return store(row_of<__nv_bfloat16>(tensor, row) + column, x);
  store(row_of<__half>(tensor, row) + column, x);
}

// A macro, so that the emulator sees each use's own line when it looks for divergent lanes.
#define IQ_FROM_LANE_XOR(value, bits) __shfl_xor_sync(::iq::kAllLanes, value, bits)

// The sum over each aligned group of kLanes lanes, with the same bits in all of them.
template <int kLanes = kWarp>
IQ_DEVICE float lane_sum(float x) {
#pragma unroll
  for (int bit = kLanes / 2; bit; bit /= 2) x += IQ_FROM_LANE_XOR(x, bit);
  return x;
}

template <int kLanes>
IQ_DEVICE float lane_max(float x) {
#pragma unroll
  for (int bit = kLanes / 2; bit; bit /= 2) x = fmaxf(x, IQ_FROM_LANE_XOR(x, bit));
  return x;
}

// One instruction in place of five shuffles: with the other bits of negative numbers flipped,
// floats sort as integers do.
IQ_DEVICE float warp_max(float x) {
  const auto flip = [](int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); };
  return __int_as_float(flip(__reduce_max_sync(kAllLanes, flip(__float_as_int(x)))));
}

IQ_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

// sigmoid(x) for gain 1, and tanh(x) = 2 sigmoid(2x) - 1 for gain 2. Both saturate exactly.
IQ_DEVICE float squash(float x, float gain) {
  return fmaf(gain, fast_reciprocal(1.0f + fast_exp2(x * (-kLog2E * gain))), 1.0f - gain);
}

IQ_DEVICE float fast_tanh(float x) { return squash(x, 2.0f); }

IQ_DEVICE float4 zero4() { return make_float4(0.0f, 0.0f, 0.0f, 0.0f); }

IQ_DEVICE void add_scaled(float4& sum, float scale, const float4& x) {
  sum.x = fmaf(scale, x.x, sum.x);
  sum.y = fmaf(scale, x.y, sum.y);
  sum.z = fmaf(scale, x.z, sum.z);
  sum.w = fmaf(scale, x.w, sum.w);
}

IQ_DEVICE float add_dot(float sum, const float4& a, const float4& b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

IQ_DEVICE float dot(const float4& a, const float4& b) { return add_dot(0.0f, a, b); }

}  // namespace iq

// float16 for the emulator: storage, and conversion with rounding to even.
#pragma once

struct __half {
#ifdef __aarch64__
  __fp16 value;
#else
  _Float16 value;
#endif
};

inline float __half2float(__half x) { return x.value; }
inline __half __float2half_rn(float x) { return {static_cast<decltype(__half::value)>(x)}; }

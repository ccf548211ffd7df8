// Which instructions for narrow products the processor has, on top of its instruction set.
//
// `isa` is a set that it has: 1 for AVX2, 2 for AVX-512.
// setup.py defines IQ_ASSEMBLES_* for the instructions that the assembler knows.
#pragma once

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifndef __linux__
#undef IQ_ASSEMBLES_AMX  // we know only how to ask Linux for it
#endif
#ifdef IQ_ASSEMBLES_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace iq {

// vpdpbusd multiplies four pairs of bytes into a 32-bit sum.
inline bool has_vnni(int isa) {
#ifdef IQ_ASSEMBLES_AVX_VNNI
  static const bool avx_vnni = [] {  // asked once: a virtual machine traps cpuid
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
  }();
  if (isa == 1) return avx_vnni;
#endif
#ifdef __x86_64__
  if (isa == 2) return __builtin_cpu_supports("avx512vnni");
#endif
  return false;
}

// AMX multiplies tiles of bfloat16 or of bytes. Linux lets a process use it only after asking.
inline bool has_amx(int isa) {
#ifdef IQ_ASSEMBLES_AMX
  if (isa != 2) return false;
  static const bool granted = [] {
    constexpr unsigned kBfloat16TilesAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && !(~d & kBfloat16TilesAndInt8) &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return granted;
#else
  return false;
#endif
}

// vdpbf16ps multiplies two pairs of bfloat16 into a float32 sum. AMD's cores do that as fast as one
// float32 multiply-add. Intel's have it too, but are reported to be faster in float32.
inline bool has_fast_vector_bfloat16(int isa) {
#ifdef IQ_ASSEMBLES_BFLOAT16
  if (isa == 2) return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
#endif
  return false;
}

}  // namespace iq

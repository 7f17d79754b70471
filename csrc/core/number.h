// Number formats, shared by the CPU and CUDA kernels so that both give the same bits.
//
// Casts round to nearest even and turn every NaN into one quiet NaN. They have no branches, so the CPU
// compiler vectorises them. All is force-inlined: this file is compiled once per instruction set, and the
// linker must never merge an AVX-512 copy of a function with a portable one.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define FASTCONV_INLINE __host__ __device__ __forceinline__
#else
#define FASTCONV_INLINE inline __attribute__((always_inline))
#endif

namespace fastconv {

// What a copy reads or writes. Without a cast only the width matters, hence the raw kinds.
enum class Element : uint8_t { raw1, raw2, raw4, raw8, bf16, f16, f32 };

FASTCONV_INLINE constexpr bool is_float(Element element) { return element >= Element::bf16; }

FASTCONV_INLINE constexpr int width_of(Element element) {
  switch (element) {
    case Element::raw1:
      return 1;
    case Element::raw4:
    case Element::f32:
      return 4;
    case Element::raw8:
      return 8;
    default:
      return 2;
  }
}

template <class To, class From>
FASTCONV_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

// Loads and stores that are valid at any address.
template <class T>
FASTCONV_INLINE T load(const void* address) {
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
FASTCONV_INLINE void store(void* address, T value) {
  memcpy(address, &value, sizeof value);
}

// What kernels report, as bits of one word.
enum Fault : uint32_t {
  kOverflowed = 1,  // A finite value became infinite.
  kNotFinite = 2,   // A NaN or an infinity was to be quantized.
};

constexpr int32_t kInfinityBits = 0x7F800000;

// Signed, because x86 before AVX-512 has no unsigned vector comparison.
FASTCONV_INLINE int32_t magnitude(uint32_t f32_bits) { return int32_t(f32_bits & 0x7FFFFFFF); }

// A select that no compiler turns into a branch.
FASTCONV_INLINE uint32_t select(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = 0u - uint32_t(condition);
  return (yes & mask) | (no & ~mask);
}

// Each format widens to, and narrows from, the bits of an fp32; `round` does both to a value that is no NaN.
// kOverflow is the least magnitude that rounds to infinity.
struct F32 {
  using Bits = uint32_t;
  static constexpr int32_t kOverflow = kInfinityBits;
  static constexpr float kEpsilon = 0x1p-23f;
  static FASTCONV_INLINE uint32_t widen(uint32_t bits) { return bits; }
  static FASTCONV_INLINE uint32_t round(uint32_t bits) { return bits; }
  static FASTCONV_INLINE uint32_t narrow(uint32_t bits) {
    return select(magnitude(bits) > kInfinityBits, 0x7FC00000, bits);
  }
};

struct BF16 {
  using Bits = uint16_t;
  static constexpr int32_t kOverflow = 0x7F7F8000;
  static constexpr float kEpsilon = 0x1p-7f;
  static FASTCONV_INLINE uint32_t widen(uint32_t bits) { return bits << 16; }
  static FASTCONV_INLINE uint32_t round(uint32_t bits) {
    return (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000;
  }
  static FASTCONV_INLINE uint32_t narrow(uint32_t bits) {
    return select(magnitude(bits) > kInfinityBits, 0x7FC0, round(bits) >> 16);
  }
};

struct F16 {
  using Bits = uint16_t;
  static constexpr int32_t kOverflow = 0x477FF000;
  static constexpr float kEpsilon = 0x1p-10f;
  static FASTCONV_INLINE uint32_t round(uint32_t bits) { return widen(narrow(bits)); }

  static FASTCONV_INLINE uint32_t widen(uint32_t bits) {
#ifdef __CUDA_ARCH__
    return bit_cast<uint32_t>(__half2float(__ushort_as_half(uint16_t(bits))));
#else
    const int32_t size = int32_t(bits & 0x7FFF);
    const uint32_t normal = (uint32_t(size) << 13) + select(size >= 0x7C00, 224u << 23, 112u << 23);
    const uint32_t subnormal = bit_cast<uint32_t>(float(size) * 0x1p-24f);
    return ((bits & 0x8000) << 16) | select(size < 0x0400, subnormal, normal);
#endif
  }

  static FASTCONV_INLINE uint32_t narrow(uint32_t bits) {
    const int32_t size = magnitude(bits);
#ifdef __CUDA_ARCH__
    const uint16_t rounded = __half_as_ushort(__float2half_rn(bit_cast<float>(bits)));
#else
    const uint32_t normal = (uint32_t(size) - (112u << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13;
    // Adding 0.5 leaves the value, rounded to a multiple of 2^-24, in the low bits.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3F000000;
    const uint32_t rounded = ((bits >> 16) & 0x8000) |
                             select(size >= kOverflow, 0x7C00, select(size < (113 << 23), subnormal, normal));
#endif
    return select(size > kInfinityBits, 0x7E00, rounded);
  }
};

// A kernel's element operation is Keep or Cast. `overflow` becomes non-zero if a finite value turns infinite.
template <class T>
struct Keep {
  using In = T;
  using Out = T;
  static constexpr bool kCasts = false;
  static FASTCONV_INLINE T apply(T value, uint32_t&) { return value; }
};

template <class From, class To>
struct Cast {
  using In = typename From::Bits;
  using Out = typename To::Bits;
  static constexpr bool kCasts = true;
  static FASTCONV_INLINE Out apply(In value, uint32_t& overflow) {
    const uint32_t wide = From::widen(value);
    if constexpr (To::kOverflow < From::kOverflow) {
      overflow |= uint32_t(magnitude(wide) >= To::kOverflow) & uint32_t(magnitude(wide) < kInfinityBits);
    }
    return Out(To::narrow(wide));
  }
};

// Calls `use` with the format of a float element.
template <class Use>
inline __attribute__((always_inline)) auto with_format(Element element, Use use) {
  return element == Element::bf16 ? use(BF16{}) : element == Element::f16 ? use(F16{}) : use(F32{});
}

// Calls `use` with the operation that turns `from` into `to`.
template <class Use>
inline __attribute__((always_inline)) auto with_operation(Element from, Element to, Use use) {
  if (from == to) {
    if (width_of(from) == 1) return use(Keep<uint8_t>{});
    if (width_of(from) == 2) return use(Keep<uint16_t>{});
    return width_of(from) == 4 ? use(Keep<uint32_t>{}) : use(Keep<uint64_t>{});
  }
  if (from == Element::bf16) return to == Element::f16 ? use(Cast<BF16, F16>{}) : use(Cast<BF16, F32>{});
  if (from == Element::f16) return to == Element::bf16 ? use(Cast<F16, BF16>{}) : use(Cast<F16, F32>{});
  return to == Element::bf16 ? use(Cast<F32, BF16>{}) : use(Cast<F32, F16>{});
}

}  // namespace fastconv

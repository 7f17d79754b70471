// What a scheme is. Each is a struct in a header of this folder, shared by both back ends and listed in
// all.h:
//
//   kName        What Python calls it.
//   (its base)   The shape of its units, which chooses the kernel; the bits of a code; the bytes of a scale.
//   scaling<W>   From a unit's largest magnitude, and the step's number, to a Scaling.
//   encode<W>    From two neighbouring weights, and the Scaling's factor, to their codes as they are stored.
//   search       If kSearches: from a group's weights, and the scale that `scaling` stores, to a better one.
//
// W is the format of the weights. Arithmetic is IEEE fp32 with one rounding per operation, and repeats that
// of each scheme's own library on a CPU, quirks included. It has no branches, so the CPU compiler vectorises
// it.
#pragma once

#include "core/transform.h"

namespace fastconv {

// Kinds of unit. Each back end has a kernel for each.
struct InRows {};
struct InGroups {};   // Short stretches of a row.
struct InSquares {};  // Those at the edges may be ragged.
struct InBlocks {};   // Stretches that are stored with their scales inside.

template <class UnitKind, int Rows, int Columns, int CodeBits, int ScaleBytes>
struct Scaled {
  using Kind = UnitKind;
  static constexpr Extent kUnit{Rows, Columns};
  static constexpr int kCodeBits = CodeBits, kScaleBytes = ScaleBytes;
  static constexpr Cell kCell{1, CodeBits == 4 ? 2 : 1, CodeBits ? 1 : 0};
  static constexpr bool kWeighted = false, kSearches = false;
  static constexpr bool kCentred =
      false;  // If so, weights are fp32, and the step's number is taken off them.
};

template <int CodeBits, int ScaleBytes>
using ScaledRows = Scaled<InRows, 1, 0, CodeBits, ScaleBytes>;
template <int Columns, int CodeBits, int ScaleBytes>
using ScaledGroups = Scaled<InGroups, 1, Columns, CodeBits, ScaleBytes>;
template <int Edge, int CodeBits, int ScaleBytes>
using ScaledSquares = Scaled<InSquares, Edge, Edge, CodeBits, ScaleBytes>;

// Such a scheme has one result, and is also the code in which that is read.
template <int Weights, int Bytes>
struct PackedBlocks {
  using Kind = InBlocks;
  static constexpr Extent kUnit{1, Weights};
  static constexpr Cell kCell{1, Weights, Bytes};
  static constexpr int kScaleBytes = 0, kTableSize = 0;
};

struct Pair {
  float first, second;
};

FASTCONV_INLINE Pair operator*(Pair pair, float factor) {
  return {pair.first * factor, pair.second * factor};
}

// The bits that are stored for a unit, and what its weights are encoded with.
struct Scaling {
  uint32_t stored;
  float factor;
};

// What the kernels need of scheme S, for weights in format W.
template <class S, class W>
struct Quantizer {
  using Written = S;
  using Format = W;
  using Bits = typename W::Bits;
  using Scale = std::conditional_t<S::kScaleBytes == kLikeWeights, Bits,
                                   std::conditional_t<S::kScaleBytes == 1, uint8_t, uint32_t>>;
  static constexpr int kCodeBits = S::kCodeBits;
  static constexpr int kColumns = int(S::kUnit.columns);

  static FASTCONV_INLINE float weight(Bits bits, float number) {
    return S::kCentred ? as_float(bits) - number : as_float(W::widen(bits));
  }

  // Magnitudes order as their bits do, with NaN and infinity on top, so the largest is found without
  // widening.
  static FASTCONV_INLINE Bits size(Bits bits, float number) {
    return (S::kCentred ? Bits(as_bits(weight(bits, number))) : bits) & Bits(Bits(~Bits(0)) >> 1);
  }

  static FASTCONV_INLINE Scaling scaling(uint32_t largest_size, float number, uint32_t& faults) {
    const uint32_t wide = W::widen(largest_size);
    faults |= select(magnitude(wide) >= kInfinityBits, kNotFinite, 0);
    return S::template scaling<W>(as_float(wide), number);
  }

  // Whether a step wants scales in fp32 that would otherwise have the format of the weights.
  static FASTCONV_INLINE bool widens_scales(const Quantize& step) {
    return S::kScaleBytes == kLikeWeights && S::kUnit.columns == 0 && step.scheme.scale_bytes == 4;
  }

  static FASTCONV_INLINE uint32_t encode(Bits first, Bits second, float factor, float number) {
    return S::template encode<W>({weight(first, number), weight(second, number)}, factor);
  }
};

// Calls `use` with the Quantizer of scheme S for weights of an element.
template <class S, class Use>
inline __attribute__((always_inline)) auto with_quantizer(Element element, Use use) {
  if constexpr (S::kCentred)
    return use(Quantizer<S, F32>{});
  else
    return with_format(element, [&](auto format) { return use(Quantizer<S, decltype(format)>{}); });
}

}  // namespace fastconv

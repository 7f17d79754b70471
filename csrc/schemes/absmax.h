// For a first pass that measures a tensor: each unit's largest magnitude in fp32, and no values.
#pragma once

#include "schemes/scheme.h"

namespace fastconv {

template <class Units>
struct Absmax : Units {
  template <class W>
  static FASTCONV_INLINE Scaling scaling(float largest, float) {
    return {as_bits(largest), 0};
  }
};

struct RowAbsmax : Absmax<ScaledRows<0, 4>> {
  static constexpr char kName[] = "absmax";
};

struct GroupAbsmax : Absmax<ScaledGroups<64, 0, 4>> {
  static constexpr char kName[] = "absmax-64";
};

}  // namespace fastconv

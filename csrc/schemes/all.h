// Every scheme and code. Python finds them by name, so their order means nothing.
#pragma once

#include "schemes/absmax.h"
#include "schemes/codes.h"
#include "schemes/fp8.h"
#include "schemes/ggml_k_centred.h"
#include "schemes/ggml_k_shifted.h"
#include "schemes/ggml_plain.h"
#include "schemes/ggml_tabled.h"
#include "schemes/integer.h"
#include "schemes/mx.h"
#include "schemes/nf4.h"
#include "schemes/nvfp4.h"

namespace fastconv {

template <class... Members>
struct List {};

// What can be written.
using Schemes = List<Fp8, Fp8Block, Int8, Int4By128, Int4By64, Int4By32, Nf4, Nf4Scales, Nvfp4, Nvfp4Search,
                     Mxfp4, Mxfp8, RowAbsmax, GroupAbsmax, ggml::Q8_0, ggml::Q4_0, ggml::Q5_0, ggml::Q5_1,
                     ggml::Q4_K, ggml::Q5_K, ggml::Q6_K, ggml::Q4_1, ggml::Q2_K, ggml::Q3_K, ggml::IQ4_NL,
                     ggml::IQ4_XS, ggml::MXFP4, ggml::WeightedQ4_0, ggml::WeightedQ4_1, ggml::WeightedQ5_0,
                     ggml::WeightedQ5_1, ggml::WeightedQ2_K, ggml::WeightedQ3_K, ggml::WeightedQ4_K,
                     ggml::WeightedQ5_K, ggml::WeightedQ6_K, ggml::WeightedIQ4_NL, ggml::WeightedIQ4_XS>;

// What can be read.
using Codes = List<Uint8, Uint4, SignedBytes, E4m3, E8m0, E2m1, E2m1OneZero, Table4, Table8, Uint4Down,
                   Uint8Down, Uint4LessOne, Uint8LessOne, Uint4EvenFirst, ggml::Q8_0, ggml::Q4_0, ggml::Q5_0,
                   ggml::Q5_1, ggml::Q4_K, ggml::Q5_K, ggml::Q6_K, ggml::Q4_1, ggml::Q2_K, ggml::Q3_K,
                   ggml::IQ4_NL, ggml::IQ4_XS, ggml::MXFP4>;

// Calls `use` with the member of a list that has the given index.
template <class... Members, class Use>
inline __attribute__((always_inline)) void with_member(List<Members...>, int index, Use use) {
  int position = 0;
  ((position++ == index ? use(Members{}) : void()), ...);
}

}  // namespace fastconv

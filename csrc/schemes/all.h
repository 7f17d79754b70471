// Every scheme and code. Python finds them by name, so their order means nothing.
#pragma once

#include "schemes/absmax.h"
#include "schemes/codes.h"
#include "schemes/fp8.h"
#include "schemes/ggml_k.h"
#include "schemes/ggml_plain.h"
#include "schemes/integer.h"
#include "schemes/mx.h"
#include "schemes/nf4.h"
#include "schemes/nvfp4.h"

namespace fastconv {

template <class... Members>
struct List {};

// What can be written.
using Schemes =
    List<Fp8, Fp8Block, Int8, Int4By128, Int4By64, Int4By32, Nf4, Nf4Scales, Nvfp4, Mxfp4, Mxfp8, RowAbsmax,
         GroupAbsmax, ggml::Q8_0, ggml::Q4_0, ggml::Q5_0, ggml::Q5_1, ggml::Q4_K, ggml::Q5_K, ggml::Q6_K>;

// What can be read.
using Codes = List<Uint8, Uint4, SignedBytes, E4m3, E8m0, E2m1, E2m1OneZero, Table4, Table8, Uint4Down,
                   Uint8Down, Uint4LessOne, Uint8LessOne, Uint4EvenFirst, ggml::Q8_0, ggml::Q4_0, ggml::Q5_0,
                   ggml::Q5_1, ggml::Q4_K, ggml::Q5_K, ggml::Q6_K>;

// Calls `use` with the member of a list that has the given index.
template <class... Members, class Use>
inline __attribute__((always_inline)) void with_member(List<Members...>, int index, Use use) {
  int position = 0;
  ((position++ == index ? use(Members{}) : void()), ...);
}

}  // namespace fastconv

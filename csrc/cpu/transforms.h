// CPU kernels for the steps in transform.h. Part of kernels.cpp, and so compiled once per instruction set.
#pragma once

#include "cpu/blocks.h"
#include "cpu/dequantize_usual.h"
#include "cpu/merge.h"
#include "cpu/quantize.h"
#include "schemes/all.h"

namespace fastconv::cpu {
namespace {

uint32_t quantize_any(const Quantize& step) {
  uint32_t faults = 0;
  with_member(Schemes{}, step.scheme.index, [&](auto scheme) {
    using S = decltype(scheme);
    faults = quantize<S>(typename S::Kind{}, step);
  });
  return faults;
}

uint32_t dequantize_any(const Dequantize& step) {
  uint32_t faults = 0;
  with_member(Codes{}, step.code.index, [&](auto code) {
    using C = decltype(code);
    faults = dequantize<C>(typename C::Kind{}, step);
  });
  return faults;
}

}  // namespace
}  // namespace fastconv::cpu

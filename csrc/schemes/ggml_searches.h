// The searches by which llama.cpp's types find a scale. See ggml.h.
//
// Each trial rounds the weights to codes, and fits a scale to those by least squares, in which a weight's
// error counts with its importance. In the names of sums, q is a code and w a weight.
#pragma once

#include "schemes/ggml.h"

namespace fastconv::ggml {

// The best of the trials so far, for codes without a shift.
template <class F>
struct BestScale {
  F scale = 0.0f, factor = 0.0f;
  F gain = 0.0f;  // By how much it lowers the error.

  FASTCONV_INLINE void consider(bool is_first, F tried, F sum_qw, F sum_qq) {
    const F fitted = choose(sum_qq > 0.0f, sum_qw / sum_qq, 0.0f);
    if (is_first) {
      *this = {fitted, tried, fitted * sum_qw};
      return;
    }
    const auto better = (sum_qq > 0.0f) & (sum_qw * sum_qw > gain * sum_qq);
    *this = {choose(better, fitted, scale), choose(better, tried, factor),
             choose(better, fitted * sum_qw, gain)};
  }

  FASTCONV_INLINE Fit<F> unless_empty(F peak, F total) const {
    const auto empty = absolute(peak) < kNegligible;
    return {choose(empty, 0.0f, scale), 0.0f, choose(empty, 0.0f, factor), 0.0f, total};
  }
};

// For codes from -middle to middle - 1. Each trial maps the extreme weight near the first.
template <int N, class F>
FASTCONV_SEARCH Fit<F> fit_centred(const F* weights, const F* importance, float middle) {
  F products[N], total = 0.0f;
  FASTCONV_UNROLL_RUN
  for (int i = 0; i < N; ++i) {
    products[i] = importance[i] * weights[i];
    total += importance[i];
  }
  const F peak = extreme<N>(weights);
  BestScale<F> best;
  FASTCONV_KEEP_LOOP
  for (int trial = 0; trial < 19; ++trial) {
    int step = trial <= 9 ? trial - 10 : trial - 9;  // 0, -9 to -1, 1 to 9.
    if (trial == 0) step = 0;
    const F factor = -(middle + 0.1f * float(step)) / peak;
    F sum_qw = 0.0f, sum_qq = 0.0f;
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < N; ++i) {
      const F code = nearest_whole(within<F>(factor * weights[i], -middle, middle - 1));
      sum_qw += products[i] * code;
      sum_qq += importance[i] * code * code;
    }
    best.consider(trial == 0, factor, sum_qw, sum_qq);
  }
  return best.unless_empty(peak, total);
}

// The stored codes of the run that begins at `at`: under its stored scale, or the fit's where that is 0.
template <int N, int Middle, class Weights, class Code>
FASTCONV_INLINE void centred_codes(Code* __restrict codes, Weights weights, int at, float scale,
                                   float factor) {
  const int32_t middle = factor == 0 && scale == 0 ? 0 : Middle;  // An empty run's are stored as zeros.
  FASTCONV_KEEP_LOOP
  for (int i = at; i < at + N; ++i) {
    const float exact = scale != 0 ? weights[i] / scale : factor * weights[i];
    codes[i] = Code(nearest_within(exact, -Middle, Middle - 1) + middle);
  }
}

// For codes from 0 to `top`. The trials stretch a run's range over top + first codes, and then over `step`
// more each time.
struct Trials {
  float top, first, step;
  int count;
};

FASTCONV_INLINE Trials weighted_trials(float top) { return {top, -0.9f, 0.05f, 37}; }

template <class F>
struct Sums {
  F q = 0.0f, qq = 0.0f, qw = 0.0f;
};

// Rounding is quicker where it need not wrap.
template <int N, bool Wraps, class F>
FASTCONV_INLINE Sums<F> round_run(F* __restrict codes, const F* weights, const F* importance, F factor,
                                  F origin, F top) {
  Sums<F> sums;
  FASTCONV_UNROLL_RUN
  for (int i = 0; i < N; ++i) {
    const F exact = factor * (weights[i] - origin);
    const F code = within<F>(Wraps ? nearest(exact) : nearest_whole(exact), 0.0f, top);
    const F weighted = importance[i] * code;
    codes[i] = code;
    sums.q += weighted;
    sums.qq += weighted * code;
    sums.qw += weighted * weights[i];
  }
  return sums;
}

template <int N, bool Squared, class F>
FASTCONV_INLINE F error_of(const F* weights, const F* importance, const F* codes, F scale, F offset) {
  F error = 0.0f;
  FASTCONV_UNROLL_RUN
  for (int i = 0; i < N; ++i) {
    const F difference = scale * codes[i] + offset - weights[i];
    error += importance[i] * (Squared ? difference * difference : absolute(difference));
  }
  return error;
}

// Fits an offset too. Each trial rounds from the best offset so far.
template <int N, bool Squared = true, class F>
FASTCONV_SEARCH Fit<F> fit_shifted(const F* weights, const F* importance, Trials trials) {
  F codes[N], least, high, total = 0.0f, sum_w = 0.0f;
  find_range<N>(weights, least, high);
  const F low = choose(least > 0.0f, 0.0f, least), top = trials.top;
  const auto flat = high == low;

  F best_factor = top / (high - low), best_scale = 1.0f / best_factor, best_offset = low, best_origin = low;
  FASTCONV_UNROLL_RUN
  for (int i = 0; i < N; ++i) {
    total += importance[i];
    sum_w += importance[i] * weights[i];
    codes[i] = within<F>(nearest(best_factor * (weights[i] - low)), 0.0f, top);
  }
  F least_error = error_of<N, Squared>(weights, importance, codes, best_scale, low);

  FASTCONV_KEEP_LOOP
  for (int trial = 0; trial < trials.count; ++trial) {
    const F origin = best_offset;
    const F factor = (trials.first + trials.step * float(trial) + trials.top) / (high - origin);
    // The largest weight always gets a small code. A GPU would gain too little for the code that it takes.
    const bool may_wrap =
        std::is_same_v<F, float> || any(!(flat | (absolute(factor * (least - origin)) < 0x1p21f)));
    const Sums<F> sums = may_wrap ? round_run<N, true>(codes, weights, importance, factor, origin, top)
                                  : round_run<N, false>(codes, weights, importance, factor, origin, top);
    const F determinant = total * sums.qq - sums.q * sums.q;
    const F free_scale = (total * sums.qw - sum_w * sums.q) / determinant;
    const F free_offset = (sums.qq * sum_w - sums.q * sums.qw) / determinant;
    const auto positive = free_offset > 0.0f;  // Which the K types cannot store.
    const F scale = choose(positive, sums.qw / sums.qq, free_scale);
    const F offset = choose(positive, 0.0f, free_offset);
    const F error = error_of<N, Squared>(weights, importance, codes, scale, offset);
    const auto better = (determinant > 0.0f) & (error < least_error);
    least_error = choose(better, error, least_error);
    best_scale = choose(better, scale, best_scale);
    best_offset = choose(better, offset, best_offset);
    best_factor = choose(better, factor, best_factor);
    best_origin = choose(better, origin, best_origin);
  }
  return {choose(flat, 0.0f, best_scale), -choose(flat, low, best_offset), choose(flat, 0.0f, best_factor),
          best_origin, total};
}

// Improves rounded codes one at a time, each by the scale that the others call for, and returns their scale.
// `Unsigned` codes are kept in bytes, and have no lower limit.
template <int N, bool Unsigned, class F>
FASTCONV_SEARCH F refine(F* codes, const F* weights, const F* importance, float low, float high) {
  F sum_qw = 0.0f, sum_qq = 0.0f;
  FASTCONV_UNROLL_RUN
  for (int i = 0; i < N; ++i) {
    sum_qw += importance[i] * weights[i] * codes[i];
    sum_qq += importance[i] * codes[i] * codes[i];
    if constexpr (Unsigned) codes[i] = as_byte(codes[i]);
  }
  int unchanged = 0;  // Once all N in a row have stayed as they are, none will change.
  FASTCONV_KEEP_LOOP
  for (int round = 0; round < 5 && unchanged < N; ++round) {
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < N; ++i) {
      if (unchanged++ >= N) continue;
      const F product = importance[i] * weights[i];
      const F rest_qw = sum_qw - product * codes[i], rest_qq = sum_qq - importance[i] * codes[i] * codes[i];
      const F code = within<F>(nearest(weights[i] * rest_qq / rest_qw), low, high);
      const auto differs = (rest_qw > 0.0f) & (code != codes[i]);
      if (!any(differs)) continue;
      const F new_qw = rest_qw + product * code, new_qq = rest_qq + importance[i] * code * code;
      const auto possible = differs & ((Unsigned ? rest_qq : new_qq) > 0.0f);
      const auto better = possible & (new_qw * new_qw * sum_qq > sum_qw * sum_qw * new_qq);
      codes[i] = choose(better, Unsigned ? as_byte(code) : code, codes[i]);
      sum_qw = choose(better, new_qw, sum_qw);
      sum_qq = choose(better, new_qq, sum_qq);
      if (any(better)) unchanged = 0;
    }
  }
  return choose(sum_qq > 0.0f, sum_qw / sum_qq, 0.0f);
}

}  // namespace fastconv::ggml

// CPU copy kernels. Compiled once per instruction set, as the level FASTCONV_LEVEL.
//
// gather moves a copy row by row. transpose shuffles register blocks into a padded tile that stays in cache,
// then moves the tile's rows out in the same way, so memory sees whole cache lines on both sides.
//
// The caller has checked bounds and that the buffers do not overlap. Any extent, stride and alignment is
// allowed. No function from a standard header that might be emitted out of line is used here: see number.h.
#include "cpu/kernels.h"

#include "cpu/simd.h"
#include "cpu/transforms.h"

namespace fastconv::cpu {
namespace {

// Casts whole vectors with the CPU's own fp16 conversions, which compilers do not use unasked. Returns how
// many.
template <class From, class To>
FASTCONV_INLINE int64_t convert_by_hardware(Cast<From, To>, [[maybe_unused]] char* dst,
                                            [[maybe_unused]] const char* src, [[maybe_unused]] int64_t count,
                                            [[maybe_unused]] uint32_t& overflow) {
#ifdef __F16C__
  constexpr bool from_half = std::is_same_v<From, F16>, to_half = std::is_same_v<To, F16>;
  if constexpr (from_half || to_half) {
    typedef int32_t Lanes __attribute__((vector_size(32)));
    Lanes overflows = {};
    for (int64_t i = 0; i + 8 <= count; i += 8) {
      const char* in = src + i * sizeof(typename From::Bits);
      char* out = dst + i * sizeof(typename To::Bits);
      Lanes wide;
      if constexpr (from_half)
        wide = Lanes(_mm256_cvtph_ps(load<__m128i>(in)));
      else if constexpr (std::is_same_v<From, BF16>)
        wide = Lanes(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(in)), 16));
      else
        wide = load<Lanes>(in);
      const Lanes size = wide & 0x7FFFFFFF;
      wide = size > kInfinityBits ? Lanes{} + 0x7FC00000 : wide;
      if constexpr (to_half) {
        overflows |= (size >= F16::kOverflow) & (size < kInfinityBits);
        store(out, _mm256_cvtps_ph(__m256(wide), _MM_FROUND_TO_NEAREST_INT));
      } else if constexpr (std::is_same_v<To, BF16>) {
        const __m256i rounded = __m256i((wide + 0x7FFF + (wide >> 16 & 1)) >> 16);
        store(out, _mm_packs_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1)));
      } else {
        store(out, wide);
      }
    }
    overflow |= _mm256_movemask_epi8(__m256i(overflows)) != 0;
    return count / 8 * 8;
  }
#endif
  return 0;
}

template <class Op>
FASTCONV_INLINE uint32_t convert(char* __restrict dst, const char* __restrict src, int64_t count) {
  using In = typename Op::In;
  using Out = typename Op::Out;
  uint32_t overflow = 0;
  if constexpr (Op::kCasts) {
    for (int64_t i = convert_by_hardware(Op{}, dst, src, count, overflow); i < count; ++i)
      store(dst + i * sizeof(Out), Op::apply(load<In>(src + i * sizeof(In)), overflow));
  } else {
    memcpy(dst, src, count * sizeof(In));
  }
  return overflow;
}

FASTCONV_INLINE void stream_bytes(char* dst, const char* src, int64_t bytes) {
  int64_t done = smaller(bytes, -reinterpret_cast<uintptr_t>(dst) % kLineBytes);
  if (done) memcpy(dst, src, done);
  for (; done + kLineBytes <= bytes; done += kLineBytes) stream_line(dst + done, src + done);
  if (done < bytes) memcpy(dst + done, src + done, bytes - done);
}

template <class Op>
FASTCONV_INLINE uint32_t move_row(char* dst, const char* src, int64_t count, bool stream) {
  constexpr int64_t in = sizeof(typename Op::In), out = sizeof(typename Op::Out);
  if (!stream || count * out < kLineBytes) return convert<Op>(dst, src, count);
  if constexpr (!Op::kCasts) {
    stream_bytes(dst, src, count * out);
    return 0;
  }
  alignas(kLineBytes) char block[1024];
  uint32_t overflow = 0;
  for (int64_t done = 0; done < count;) {
    // Blocks end on line boundaries of the destination, so that only a row's ends are partial lines.
    const int64_t skew = reinterpret_cast<uintptr_t>(dst + done * out) % kLineBytes;
    const int64_t step = smaller(count - done, (int64_t(sizeof block) - skew) / out);
    overflow |= convert<Op>(block, src + done * in, step);
    stream_bytes(dst + done * out, block, step * out);
    done += step;
  }
  return overflow;
}

template <class Op>
bool gather(const Copy& copy, bool stream) {
  using In = typename Op::In;
  const Axis inner = copy.axes[copy.rank - 1];
  const bool dense = inner.src == sizeof(In) && inner.dst == sizeof(typename Op::Out);
  int64_t index[kMaxAxes] = {}, from = copy.src, to = copy.dst;
  uint32_t overflow = 0;
  for (;;) {
    const char* src = reinterpret_cast<const char*>(from);
    char* dst = reinterpret_cast<char*>(to);
    if (dense) {
      overflow |= move_row<Op>(dst, src, inner.count, stream);
    } else {
      for (int64_t i = 0; i < inner.count; ++i)
        store(dst + i * inner.dst, Op::apply(load<In>(src + i * inner.src), overflow));
    }
    int a = copy.rank - 2;
    for (; a >= 0 && ++index[a] == copy.axes[a].count; --a) {
      index[a] = 0;
      from -= (copy.axes[a].count - 1) * copy.axes[a].src;
      to -= (copy.axes[a].count - 1) * copy.axes[a].dst;
    }
    if (a < 0) break;
    from += copy.axes[a].src;
    to += copy.axes[a].dst;
  }
  if (stream) stream_fence();
  return overflow;
}

// The extra line keeps a tile's rows from competing for the same cache sets.
template <class T>
constexpr int64_t kTilePitch = kTransposeRows * sizeof(T) + kLineBytes;

// tile[c][r] = rows[r][c]
template <class T>
void fill_tile(char* tile, const char* const* rows, int64_t row_count, int64_t column_count) {
  constexpr int width = sizeof(T), square = kLaneBytes / width, lanes = kVectorBytes / kLaneBytes;
  constexpr int64_t pitch = kTilePitch<T>;
  const int64_t vector_rows = row_count / square * square;
  const int64_t vector_columns = column_count / (square * lanes) * (square * lanes);
  for (int64_t r = 0; r < vector_rows; r += square) {
    const int64_t ahead = smaller(r + square, vector_rows - square);
    for (int64_t c = 0; c < vector_columns; c += square * lanes) {
      Vector<T> block[square];
#pragma GCC unroll 16
      for (int i = 0; i < square; ++i) {
        if (c * width % kLineBytes == 0) __builtin_prefetch(rows[ahead + i] + c * width, 0, 2);
        block[i] = load<Vector<T>>(rows[r + i] + c * width);
      }
      transpose_lanes<T>(block);
#pragma GCC unroll 16
      for (int i = 0; i < square; ++i) {
#pragma GCC unroll 4
        for (int lane = 0; lane < lanes; ++lane) {
          memcpy(tile + (c + lane * square + i) * pitch + r * width,
                 reinterpret_cast<const char*>(&block[i]) + lane * kLaneBytes, kLaneBytes);
        }
      }
    }
  }
  for (int64_t r = 0; r < row_count; ++r) {
    for (int64_t c = r < vector_rows ? vector_columns : 0; c < column_count; ++c) {
      store(tile + c * pitch + r * width, load<T>(rows[r] + c * width));
    }
  }
}

template <class Op>
bool transpose(const Transpose& copy, int64_t first_tile, int64_t last_tile, bool stream, char* tile) {
  using In = typename Op::In;
  constexpr int64_t in = sizeof(In), out = sizeof(typename Op::Out), columns = kTransposeColumnBytes / in;
  static_assert(columns * kTilePitch<In> <= kTransposeScratchBytes);
  const int64_t across = (copy.columns.count + columns - 1) / columns;
  const int64_t down = (copy.rows.count + kTransposeRows - 1) / kTransposeRows;
  uint32_t overflow = 0;
  for (int64_t t = first_tile; t < last_tile; ++t) {
    const Offsets batch = offsets_at(copy.batch, t / (across * down));
    const int64_t row = t / across % down * kTransposeRows, column = t % across * columns;
    const int64_t row_count = smaller(kTransposeRows, copy.rows.count - row);
    const int64_t column_count = smaller(columns, copy.columns.count - column);
    const char* src = reinterpret_cast<const char*>(copy.src + batch.src + column * in);
    char* dst = reinterpret_cast<char*>(copy.dst + batch.dst + row * out);
    const char* rows[kTransposeRows];
    for (int64_t r = 0; r < row_count; ++r) rows[r] = src + offsets_at(copy.rows, row + r).src;
    fill_tile<In>(tile, rows, row_count, column_count);
    for (int64_t c = 0; c < column_count; ++c) {
      overflow |= move_row<Op>(dst + offsets_at(copy.columns, column + c).dst, tile + c * kTilePitch<In>,
                               row_count, stream);
    }
  }
  if (stream) stream_fence();
  return overflow;
}

bool gather_any(const Copy& copy, bool stream) {
  return with_operation(copy.from, copy.to, [&](auto op) { return gather<decltype(op)>(copy, stream); });
}

bool transpose_any(const Transpose& copy, int64_t first_tile, int64_t last_tile, bool stream, char* scratch) {
  return with_operation(copy.from, copy.to, [&](auto op) {
    return transpose<decltype(op)>(copy, first_tile, last_tile, stream, scratch);
  });
}

// Taken from the compiler flags, so a level can never claim less than it was built for.
#if defined(__AVX512F__)
constexpr Feature kNeeds = Feature::avx512;
#elif defined(__AVX2__)
constexpr Feature kNeeds = Feature::avx2;
#else
constexpr Feature kNeeds = Feature::none;
#endif

}  // namespace

#define FASTCONV_QUOTE(name) #name
#define FASTCONV_NAME(name) FASTCONV_QUOTE(name)
extern const Level FASTCONV_LEVEL{FASTCONV_NAME(FASTCONV_LEVEL),
                                  kNeeds,
                                  gather_any,
                                  transpose_any,
                                  quantize_any,
                                  dequantize_any,
                                  merge_any};

}  // namespace fastconv::cpu

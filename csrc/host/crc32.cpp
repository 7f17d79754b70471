// Polynomials are bit-reflected, as zip defines them: bit 31 is x^0.
#include "host/crc32.h"

#include <array>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace fastconv::cpu {
namespace {

constexpr uint32_t times_x(uint32_t a) { return (a >> 1) ^ (a & 1 ? 0xEDB88320 : 0); }

constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a; a <<= 1, b = times_x(b)) product ^= a >> 31 ? b : 0;
  return product;
}

// kSquares[k] is x to the 2^k.
constexpr auto kSquares = [] {
  std::array<uint32_t, 64> squares{1u << 30};
  for (size_t k = 1; k < squares.size(); ++k) squares[k] = multiply(squares[k - 1], squares[k - 1]);
  return squares;
}();

constexpr uint32_t x_to_the(uint64_t power) {
  uint32_t result = 1u << 31;
  for (int k = 0; power; power >>= 1, ++k) {
    if (power & 1) result = multiply(result, kSquares[k]);
  }
  return result;
}

// kTables[k][b] is the state after byte b and k zero bytes.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t state = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) state = times_x(state);
      table[byte] = state;
    }
  }
  return tables;
}();

uint32_t by_table(uint32_t state, const char* data, int64_t size) {
  for (; size >= 8; size -= 8, data += 8) {
    uint64_t word;
    __builtin_memcpy(&word, data, 8);
    word ^= state;
    state = 0;
    for (int i = 0; i < 8; ++i) state ^= kTables[7 - i][(word >> 8 * i) & 0xFF];
  }
  for (; size > 0; --size) state = (state >> 8) ^ kTables[0][(state ^ uint8_t(*data++)) & 0xFF];
  return state;
}

#ifdef __x86_64__
// Folding replaces a block by one with the same remainder kBlock bytes later, until one block is left.
constexpr int64_t kBlock = 128;
constexpr int64_t kFoldLow = int64_t(x_to_the(8 * kBlock + 32)) << 1;
constexpr int64_t kFoldHigh = int64_t(x_to_the(8 * kBlock - 32)) << 1;

__attribute__((target("pclmul"))) void fold_128(char* block, const char* data, int64_t blocks) {
  const __m128i by = _mm_set_epi64x(kFoldHigh, kFoldLow);
  __m128i sums[kBlock / 16];
  __builtin_memcpy(sums, block, kBlock);
  for (const __m128i* next = reinterpret_cast<const __m128i*>(data); blocks > 0; --blocks) {
    for (__m128i& sum : sums) {
      sum =
          _mm_clmulepi64_si128(sum, by, 0x00) ^ _mm_clmulepi64_si128(sum, by, 0x11) ^ _mm_loadu_si128(next++);
    }
  }
  __builtin_memcpy(block, sums, kBlock);
}

__attribute__((target("avx2,vpclmulqdq"))) void fold_256(char* block, const char* data, int64_t blocks) {
  const __m256i by = _mm256_set_epi64x(kFoldHigh, kFoldLow, kFoldHigh, kFoldLow);
  __m256i sums[kBlock / 32];
  __builtin_memcpy(sums, block, kBlock);
  for (const __m256i* next = reinterpret_cast<const __m256i*>(data); blocks > 0; --blocks) {
    for (__m256i& sum : sums) {
      sum = _mm256_clmulepi64_epi128(sum, by, 0x00) ^ _mm256_clmulepi64_epi128(sum, by, 0x11) ^
            _mm256_loadu_si256(next++);
    }
  }
  __builtin_memcpy(block, sums, kBlock);
}
#endif

}  // namespace

uint32_t crc32(const char* data, int64_t size, [[maybe_unused]] bool accelerated) {
#ifdef __x86_64__
  if (accelerated && size >= 2 * kBlock && __builtin_cpu_supports("pclmul")) {
    char block[kBlock];
    __builtin_memcpy(block, data, kBlock);
    for (int i = 0; i < 4; ++i) block[i] = char(~block[i]);  // The initial state, all ones.
    // Short inputs take the narrow path, which also keeps it tested on CPUs that have the wide one.
    const bool wide = size >= 4096 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq");
    (wide ? fold_256 : fold_128)(block, data + kBlock, size / kBlock - 1);
    return ~by_table(by_table(0, block, kBlock), data + size / kBlock * kBlock, size % kBlock);
  }
#endif
  return ~by_table(~0u, data, size);
}

uint32_t crc32_contribution(uint32_t crc, int64_t following) {
  return multiply(crc, x_to_the(8 * uint64_t(following)));
}

}  // namespace fastconv::cpu

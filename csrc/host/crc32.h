// The CRC32 of zip records, computed tile by tile in any order.
#pragma once

#include <cstdint>

namespace fastconv::cpu {

// With `accelerated`, uses carry-less multiplication if the CPU has it.
uint32_t crc32(const char* data, int64_t size, bool accelerated);

// What a block with checksum `crc` contributes when `following` more bytes come after it.
// A record's checksum is the XOR of its blocks' contributions.
uint32_t crc32_contribution(uint32_t crc, int64_t following);

}  // namespace fastconv::cpu

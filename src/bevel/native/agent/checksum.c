/* XXH32 with a seed of 0. Unlike a CRC it keeps up with a fast link without tables. */
#include "protocol.h"

#define PRIME_1 0x9E3779B1u
#define PRIME_2 0x85EBCA77u
#define PRIME_3 0xC2B2AE3Du
#define PRIME_4 0x27D4EB2Fu
#define PRIME_5 0x165667B1u
#define STRIPE 16

static uint32_t rotated(uint32_t word, int bits) { return word << bits | word >> (32 - bits); }

static uint32_t word_at(const uint8_t *bytes) {
    uint32_t word;
    __builtin_memcpy(&word, bytes, sizeof word);
    return word;
}

static uint32_t absorbed(uint32_t lane, const uint8_t *bytes) {
    return rotated(lane + word_at(bytes) * PRIME_2, 13) * PRIME_1;
}

static uint32_t of_stripes(const uint8_t *bytes, size_t stripes) {
    uint32_t first = PRIME_1 + PRIME_2, second = PRIME_2, third = 0, fourth = 0 - PRIME_1;
    for (; stripes; --stripes, bytes += STRIPE) {
        first = absorbed(first, bytes);
        second = absorbed(second, bytes + 4);
        third = absorbed(third, bytes + 8);
        fourth = absorbed(fourth, bytes + 12);
    }
    return rotated(first, 1) + rotated(second, 7) + rotated(third, 12) + rotated(fourth, 18);
}

uint32_t checksum(const void *start, size_t count) {
    const uint8_t *bytes = start;
    uint32_t hash = (count < STRIPE ? PRIME_5 : of_stripes(bytes, count / STRIPE)) + (uint32_t)count;
    size_t at = count - count % STRIPE;
    for (; at + 4 <= count; at += 4) hash = rotated(hash + word_at(bytes + at) * PRIME_3, 17) * PRIME_4;
    for (; at < count; ++at) hash = rotated(hash + bytes[at] * PRIME_5, 11) * PRIME_1;
    hash = (hash ^ hash >> 15) * PRIME_2;
    hash = (hash ^ hash >> 13) * PRIME_3;
    return hash ^ hash >> 16;
}

// The arithmetic of the checksum kernel in instruments.ptx, for bytes that have reached the host.
#include "internal.h"

uint64_t mg_checksum(const char *bytes, size_t count) {
    uint64_t sum = 0, salt = 0, rest = 0;
    size_t at = 0;
    for (uint32_t word; at + sizeof word <= count; at += sizeof word) {
        memcpy(&word, bytes + at, sizeof word);
        salt += UINT64_C(0x9E3779B97F4A7C15);
        uint64_t x = word + salt;
        x = (x ^ x >> 32) * UINT64_C(0xD6E8FEB86659FD93);
        sum += x ^ x >> 32;
    }
    memcpy(&rest, bytes + at, count - at);
    return sum ^ rest;
}

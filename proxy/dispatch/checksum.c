// The checksum kernel of device_kernels.ptx: its blocks, its table, and its arithmetic for bytes on the host.
#include "internal.h"

enum { PIECE_BYTES = 256 << 10 };

size_t mg_select_blocks(const mg_block *blocks, size_t count, mg_role role, mg_range *selected) {
    size_t found = 0;
    for (size_t i = 0; i < count; i++)
        if (blocks[i].role == role)
            selected[found++] = (mg_range){blocks[i].address, blocks[i].bytes};
    return found;
}

size_t mg_cut_pieces(const mg_range *blocks, size_t count, mg_piece *pieces) {
    size_t cut = 0;
    for (size_t i = 0; i < count; i++)
        for (uint64_t at = 0, end = blocks[i].bytes / 4 * 4; at < end; at += PIECE_BYTES, cut++)
            if (pieces)
                pieces[cut] = (mg_piece){blocks[i].address + at,
                                         end - at < PIECE_BYTES ? end - at : PIECE_BYTES, at / 4, i};
    return cut;
}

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

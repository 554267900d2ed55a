// Where the proxies of one node tell each other that they have come to the gate.
#include "internal.h"

void mg_post_round(mg_board *board, uint32_t place, uint64_t number) {
    __atomic_store_n(&board->rounds[place], number, __ATOMIC_SEQ_CST);
    futex_bump(&board->news);
}

bool mg_await_round(mg_board *board, const uint32_t *places, size_t count, uint64_t number,
                    int64_t timeout_ns) {
    for (int64_t start = now_ns();;) {
        uint32_t seen = LOAD(board->news);
        while (count && LOAD(board->rounds[places[count - 1]]) == number)
            count--;
        // In this order: the coordinator hears every arrival that was posted before it froze this rank.
        if (!count)
            return !is_frozen();
        int64_t waited = now_ns() - start;
        if (waited >= timeout_ns)
            return false;
        if (!state.channel->spin)
            futex_sleep(&board->news, seen, timeout_ns - waited);
    }
}

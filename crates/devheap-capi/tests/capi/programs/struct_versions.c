// Plays programs that were compiled against older and newer headers.

#include "check.h"

static void options(void) {
    devheap_heap *heap;
    // An older struct ends before the reservation, so what lies there is not ours to read.
    devheap_heap_options older = {.budget_bytes = 8 * MIB, .initial_reservation_bytes = 4 * MIB};
    FAILS(devheap_heap_open("sim", &older, &heap), INVALID_ARGUMENT, "struct_size is 0");
    older.struct_size = offsetof(devheap_heap_options, initial_reservation_bytes);
    OK(devheap_heap_open("sim", &older, &heap));
    CHECK(stats_of(heap).budget_bytes == 8 * MIB && stats_of(heap).reserved_bytes == 0);

    struct {
        devheap_heap_options known;
        uint64_t unknown;
    } newer = {older, 0};
    newer.known.struct_size = sizeof newer;
    OK(devheap_heap_open("sim", &newer.known, &heap));
    CHECK(stats_of(heap).reserved_bytes == 4 * MIB);
    newer.unknown = 1;
    FAILS(devheap_heap_open("sim", &newer.known, &heap), UNSUPPORTED, "newer than this library");
}

static void figures(void) {
    devheap_heap *heap = open_heap("sim", 0);
    new_block(new_stream(heap), 100);
    CHECK(stats_of(heap).bookkeeping_bytes > 0);
    devheap_stats older = {offsetof(devheap_stats, peak_live_bytes), .peak_live_bytes = 7};
    OK(devheap_heap_stats(heap, &older));
    CHECK(older.live_bytes == 100 && older.peak_live_bytes == 7);

    struct {
        devheap_stats known;
        uint64_t unknown;
    } newer = {{.struct_size = sizeof newer}, 7};
    OK(devheap_heap_stats(heap, &newer.known));
    CHECK(newer.known.struct_size == sizeof newer && newer.known.peak_live_bytes == 100 && newer.unknown == 0);

    uint64_t impossible[] = {0, 4, 20, 1 << 20, UINT64_MAX};
    for (size_t i = 0; i < sizeof impossible / sizeof *impossible; i++) {
        older.struct_size = impossible[i];
        FAILS(devheap_heap_stats(heap, &older), INVALID_ARGUMENT, "sizeof");
    }
    FAILS(devheap_heap_stats(heap, NULL), INVALID_ARGUMENT, "null");
}

int main(void) {
    options();
    figures();
    return 0;
}

// A step that repeats, on a heap that learns and on one that does not.

#include "check.h"

enum { LAYERS = 6, REQUESTS_PER_STEP = 2 * LAYERS, STEPS = 10 };

static void run_steps(devheap_heap *heap, devheap_stream *stream) {
    for (int step = 0; step < STEPS; step++) {
        void *kept[LAYERS];
        for (size_t layer = 0; layer < LAYERS; layer++) {
            char *scratch = new_block(stream, (size_t)300 << (3 * layer));
            OK(devheap_alloc_aligned(stream, (layer + 1) * MIB, 16, &kept[layer]));
            OK(devheap_free(heap, scratch));
        }
        for (size_t layer = LAYERS; layer-- > 0;) OK(devheap_free(heap, kept[layer]));
        OK(devheap_heap_mark_step(heap));
    }
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    devheap_heap *heap;
    devheap_heap_options options = {.struct_size = sizeof options, .flags = DEVHEAP_HEAP_LEARN};
    OK(devheap_heap_open(arguments[1], &options, &heap));
    devheap_stream *stream = new_stream(heap);
    run_steps(heap, stream);
    devheap_stats learnt = stats_of(heap);
    CHECK(learnt.plans == 1 && learnt.planning_micros > 0);

    OK(devheap_heap_reset_peaks(heap));
    run_steps(heap, stream);
    devheap_stats later = stats_of(heap);
    CHECK(later.plan_hits == learnt.plan_hits + STEPS * REQUESTS_PER_STEP);
    CHECK(later.plan_misses == learnt.plan_misses);
    CHECK(later.peak_reserved_bytes == learnt.reserved_bytes);

    new_block(stream, 77 * MIB);
    CHECK(stats_of(heap).plan_misses == later.plan_misses + 1);

    devheap_heap *plain = open_heap(arguments[1], 0);
    run_steps(plain, new_stream(plain));
    CHECK(stats_of(plain).plans == 0 && stats_of(plain).plan_hits == 0);
    return 0;
}

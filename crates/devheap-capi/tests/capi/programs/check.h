// What the test programs share.

#include <devheap.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB ((size_t)1 << 20)

#define CHECK(condition)                                                                 \
    do {                                                                                 \
        if (!(condition)) {                                                              \
            fprintf(stderr, "%s:%d: not true: %s\nlast error: %s\n", __FILE__, __LINE__, \
                    #condition, devheap_last_error_message());                           \
            _Exit(1);                                                                    \
        }                                                                                \
    } while (0)

// Success is 0 for the drivers too.
#define OK(call) CHECK((call) == 0)
#define FAILS(call, status, words) \
    CHECK((call) == DEVHEAP_ERROR_##status && strstr(devheap_last_error_message(), words))

static inline devheap_heap *open_heap(const char *device, size_t budget) {
    devheap_heap *heap;
    devheap_heap_options options = {.struct_size = sizeof options, .budget_bytes = budget};
    OK(devheap_heap_open(device, &options, &heap));
    return heap;
}

static inline devheap_stream *new_stream(devheap_heap *heap) {
    devheap_stream *stream;
    OK(devheap_stream_create(heap, 0, &stream));
    return stream;
}

static inline char *new_block(devheap_stream *stream, size_t bytes) {
    void *block;
    OK(devheap_alloc(stream, bytes, &block));
    return block;
}

static inline devheap_stats stats_of(devheap_heap *heap) {
    devheap_stats stats = {.struct_size = sizeof stats};
    OK(devheap_heap_stats(heap, &stats));
    return stats;
}

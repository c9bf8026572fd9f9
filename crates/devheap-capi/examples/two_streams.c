// Shares a block between two streams, then runs out of memory and says why.
//
//     cc two_streams.c -ldevheap && ./a.out cuda:0

#include <devheap.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static void check(devheap_status status) {
    if (status != DEVHEAP_OK) {
        fprintf(stderr, "%s\n", devheap_last_error_message());
        exit(1);
    }
}

int main(int argc, char **argv) {
    printf("devheap %s\n", devheap_version());

    devheap_heap *heap;
    devheap_heap_options options = {.struct_size = sizeof options, .budget_bytes = 64 << 20};
    check(devheap_heap_open(argc > 1 ? argv[1] : "host", &options, &heap));

    // An engine that has streams of its own calls devheap_stream_adopt() instead.
    devheap_stream *copy, *compute;
    check(devheap_stream_create(heap, 0, &copy));
    check(devheap_stream_create(heap, 0, &compute));

    void *weights;
    check(devheap_alloc(copy, 48 << 20, &weights));
    // Queue the upload on `copy` here.
    check(devheap_stream_wait_for(compute, copy));
    check(devheap_record_use(heap, weights, compute));
    // Queue kernels that read the weights on `compute` here.

    void *too_much;
    if (devheap_alloc(compute, 32 << 20, &too_much) != DEVHEAP_ERROR_OUT_OF_MEMORY) return 1;
    devheap_out_of_memory why = {.struct_size = sizeof why};
    check(devheap_last_out_of_memory(&why));
    printf("%s\n%" PRIu64 " bytes were free\n", devheap_last_error_message(), why.free_bytes);

    // This returns at once. The bytes are lent again only after the kernels.
    check(devheap_free(heap, weights));

    devheap_stats stats = {.struct_size = sizeof stats};
    check(devheap_heap_stats(heap, &stats));
    printf("at most %" PRIu64 " bytes were reserved\n", stats.peak_reserved_bytes);

    check(devheap_stream_destroy(copy));
    check(devheap_stream_destroy(compute));
    check(devheap_heap_close(heap));
    return 0;
}

// Borrows one heap's stream for another, and the device's default stream.

#include "check.h"

int main(int argc, char **argv) {
    CHECK(argc == 2);
    devheap_heap *lender = open_heap(argv[1], 0), *heap = open_heap(argv[1], 0);
    devheap_stream *owner = new_stream(lender), *stream, *again;
    void *raws[2] = {NULL, NULL}, *raw;
    OK(devheap_stream_raw(owner, &raws[0]));
    CHECK(raws[0] != NULL);
    FAILS(devheap_stream_adopt(lender, raws[0], 0, &again), INVALID_ARGUMENT, "already");

    for (int round = 0; round < 4; round++) {
        OK(devheap_stream_adopt(heap, raws[round % 2], 0, &stream));
        FAILS(devheap_stream_adopt(heap, raws[round % 2], 0, &again), INVALID_ARGUMENT, "already");
        OK(devheap_stream_raw(stream, &raw));
        CHECK(raw == raws[round % 2]);
        char *block = new_block(stream, MIB);
        OK(devheap_stream_destroy(stream));
        OK(devheap_free(heap, block));
    }

    // The stream was only lent, so it still works.
    OK(devheap_heap_close(heap));
    OK(devheap_stream_synchronize(owner));
    OK(devheap_stream_destroy(owner));
    OK(devheap_heap_close(lender));
    return 0;
}

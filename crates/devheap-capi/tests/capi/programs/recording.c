// Records three steps to the file that is named.

#include "check.h"

int main(int argc, char **argv) {
    CHECK(argc == 2);
    devheap_heap *heap = open_heap("sim", 0);
    devheap_stream *a = new_stream(heap), *b = new_stream(heap);
    FAILS(devheap_recording_finish(heap), INVALID_ARGUMENT, "not being recorded");
    FAILS(devheap_recording_start(heap, NULL), INVALID_ARGUMENT, "path is null");
    FAILS(devheap_recording_start(heap, "."), FILE, "cannot write");

    OK(devheap_recording_start(heap, argv[1]));
    FAILS(devheap_recording_start(heap, argv[1]), INVALID_ARGUMENT, "already");
    for (int step = 0; step < 3; step++) {
        char *block = new_block(a, 4096);
        OK(devheap_record_use(heap, block, b));
        OK(devheap_free(heap, block));
        OK(devheap_heap_mark_step(heap));
    }
    OK(devheap_stream_destroy(a));
    OK(devheap_stream_destroy(b));
    FAILS(devheap_heap_close(heap), IN_USE, "recorded");
    OK(devheap_recording_finish(heap));
    OK(devheap_heap_close(heap));
    return 0;
}

// A graph on two streams, whose input and scratch memory are freed before it is launched.

#include "check.h"
#include "driver.h"

int main(void) {
    const size_t len = 2 * MIB;
    void *raw, *raw_fork, *host, *graph, *executable, *refused;
    start_cuda();
    OK(cuMemAllocHost_v2(&host, len));
    devheap_heap *heap = open_heap("cuda", 16 * MIB);
    devheap_stream *origin = new_stream(heap), *fork = new_stream(heap);
    OK(devheap_stream_raw(origin, &raw));
    OK(devheap_stream_raw(fork, &raw_fork));
    devheap_graph_pool *pool;
    OK(devheap_graph_pool_create(heap, &pool));
    OK(devheap_graph_pool_reserve(pool, len));
    CHECK(stats_of(heap).reserved_bytes == len);
    FAILS(devheap_graph_pool_prepare_launch(pool, origin), INVALID_ARGUMENT, "no capture");
    FAILS(devheap_capture_join(origin, fork), INVALID_ARGUMENT, "no capture");

    char *input = new_block(origin, len);
    OK(cuMemsetD8Async(input, 0x11, len, raw));

    OK(devheap_capture_begin(origin, pool));
    OK(cuStreamBeginCapture_v2(raw, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(devheap_capture_join(origin, fork));
    char *scratch = new_block(fork, len), *output = new_block(origin, len);
    OK(devheap_record_use(heap, input, fork));
    OK(cuMemcpyDtoDAsync_v2(scratch, input, len, raw_fork));
    OK(devheap_stream_wait_for(origin, fork));
    OK(devheap_record_use(heap, scratch, origin));
    OK(cuMemcpyDtoDAsync_v2(output, scratch, len, raw));
    OK(devheap_free(heap, scratch));

    // None of these failures spoils the driver's capture.
    FAILS(devheap_capture_begin(origin, pool), INVALID_ARGUMENT, "captured");
    FAILS(devheap_stream_synchronize(origin), INVALID_ARGUMENT, "captured");
    FAILS(devheap_capture_end(fork), INVALID_ARGUMENT, "no capture");
    FAILS(devheap_stream_destroy(origin), IN_USE, "end the capture");
    FAILS(devheap_stream_destroy(fork), IN_USE, "end the capture");
    FAILS(devheap_graph_pool_destroy(pool), IN_USE, "end the capture");
    FAILS(devheap_alloc(origin, 14 * MIB, &refused), OUT_OF_MEMORY, "does not fit");
    OK(cuStreamEndCapture(raw, &graph));
    OK(devheap_capture_end(origin));
    OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    OK(devheap_free(heap, input));

    for (int launch = 0; launch < 3; launch++) {
        char *other = new_block(origin, len);
        OK(cuMemsetD8Async(other, 0x22, len, raw));
        OK(cuMemsetD8Async(output, 0, len, raw));
        OK(devheap_graph_pool_prepare_launch(pool, origin));
        OK(cuGraphLaunch(executable, raw));
        OK(cuMemcpyDtoHAsync_v2(host, output, len, raw));
        OK(devheap_stream_synchronize(origin));
        CHECK(count_other_than(0x11, host, len) == 0);
        OK(cuMemcpyDtoHAsync_v2(host, other, len, raw));
        OK(devheap_stream_synchronize(origin));
        CHECK(count_other_than(0x22, host, len) == 0);
        OK(devheap_free(heap, other));
        OK(devheap_heap_synchronize(heap));
        OK(devheap_heap_trim(heap, NULL));
    }

    uint64_t released;
    OK(devheap_free(heap, output));
    OK(devheap_graph_pool_destroy(pool));
    OK(devheap_heap_synchronize(heap));
    OK(devheap_heap_trim(heap, &released));
    CHECK(released >= len && stats_of(heap).reserved_bytes == 0);
    OK(devheap_stream_destroy(origin));
    OK(devheap_stream_destroy(fork));
    OK(devheap_heap_close(heap));
    return 0;
}

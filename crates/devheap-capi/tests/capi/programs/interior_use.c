// A stalled stream copies a view of a block, which is freed and asked for again meanwhile.

#include <semaphore.h>

#include "check.h"
#include "driver.h"

static void stall(void *gate) { OK(sem_wait(gate)); }

int main(int argc, char **argv) {
    const size_t len = 8 * MIB, offset = 4096;
    void *raw_a, *raw_b, *host;
    sem_t gate;
    CHECK(argc == 2);
    start_cuda();
    OK(sem_init(&gate, 0, 0));
    OK(cuMemAllocHost_v2(&host, len));
    OK(cuStreamCreate(&raw_a, CU_STREAM_NON_BLOCKING));
    OK(cuStreamCreate(&raw_b, CU_STREAM_NON_BLOCKING));

    devheap_heap *heap = open_heap("cuda:0", 64 * MIB);
    devheap_stream *a, *b;
    OK(devheap_stream_adopt(heap, raw_a, 0, &a));
    OK(devheap_stream_adopt(heap, raw_b, DEVHEAP_STREAM_MAY_BLOCK, &b));

    char *base = new_block(a, len);
    OK(cuMemsetD8Async(base, 0x11, len, raw_a));
    OK(devheap_stream_wait_for(b, a));
    OK(cuLaunchHostFunc(raw_b, stall, &gate));
    OK(cuMemcpyDtoHAsync_v2(host, base + offset, len - offset, raw_b));
    if (strcmp(argv[1], "record") == 0) OK(devheap_record_use(heap, base + offset, b));
    OK(devheap_free(heap, base));

    char *next = new_block(a, len);
    OK(cuMemsetD8Async(next, 0x22, len, raw_a));
    OK(devheap_stream_synchronize(a));
    OK(sem_post(&gate));
    OK(devheap_stream_synchronize(b));
    printf("%zu bytes were overwritten\n", count_other_than(0x11, host, len - offset));

    OK(devheap_free(heap, next));
    OK(devheap_stream_destroy(a));
    OK(devheap_stream_destroy(b));
    OK(cuStreamDestroy_v2(raw_a));
    OK(cuStreamDestroy_v2(raw_b));
    OK(devheap_heap_close(heap));
    return 0;
}

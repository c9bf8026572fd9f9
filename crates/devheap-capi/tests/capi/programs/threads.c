// Threads fill blocks of one heap with their own numbers, and fail in their own ways.

#include <pthread.h>

#include "check.h"

enum { THREADS = 4, ROUNDS = 500, LEN = 3000 };

static devheap_heap *heap;
static devheap_stream *shared;

static void *work(void *argument) {
    int number = *(int *)argument;
    char expected[LEN], words[32];
    void *refused;
    memset(expected, number, LEN);
    sprintf(words, "alignment %d ", number);
    CHECK(strcmp(devheap_last_error_message(), "") == 0);
    FAILS(devheap_alloc_aligned(shared, 1, number, &refused), INVALID_ARGUMENT, words);

    devheap_stream *own = new_stream(heap);
    for (int round = 0; round < ROUNDS; round++) {
        char *block = memset(new_block(round % 2 ? own : shared, LEN), number, LEN);
        OK(devheap_record_use(heap, block + round, own));
        CHECK(memcmp(block, expected, LEN) == 0);
        OK(devheap_free(heap, block));
    }
    OK(devheap_stream_destroy(own));
    CHECK(strstr(devheap_last_error_message(), words));
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    int numbers[THREADS] = {3, 5, 6, 7};
    shared = new_stream(heap = open_heap("host", 0));
    for (int i = 0; i < THREADS; i++) OK(pthread_create(&threads[i], NULL, work, &numbers[i]));
    for (int i = 0; i < THREADS; i++) OK(pthread_join(threads[i], NULL));
    CHECK(stats_of(heap).frees == THREADS * ROUNDS && strcmp(devheap_last_error_message(), "") == 0);
    OK(devheap_stream_destroy(shared));
    OK(devheap_heap_close(heap));
    return 0;
}

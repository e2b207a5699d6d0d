/* A thread that is waiting for an event when its context is closed gets no more events, and can still be cancelled
 * (Linux, uverbs_async_event_destroy_uobj). Programs close a device with objects left in it, and leave that thread be. */
#include "case.h"

#include <pthread.h>

static void *wait_for_event(void *context) {
    /* A signal would restart the wait, on a descriptor that is closed. */
    sigset_t all;
    sigfillset(&all), pthread_sigmask(SIG_BLOCK, &all, NULL);
    ibv_get_async_event(context, &(struct ibv_async_event){0});
    return NULL;
}

int main(void) {
    struct ibv_context *closed = open_first(), *open = open_first();
    NEED(ibv_alloc_pd(closed));
    pthread_t waiter;
    MUST(pthread_create(&waiter, NULL, wait_for_event, closed));
    usleep(limit_ms(200) * 1000);
    MUST(ibv_close_device(closed));

    configure("ip address add 10.79.8.1/24 dev eth0");
    if (!readable(open->async_fd, limit_ms(3000))) FAIL("an event in the open context, got none");
    usleep(50000);
    void *outcome;
    pthread_cancel(waiter);
    MUST(pthread_join(waiter, &outcome));
    if (outcome != PTHREAD_CANCELED) FAIL("the closed context's thread to go on waiting, got its return");
}

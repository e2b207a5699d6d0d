/* A receiver that ends as soon as it has its message. */
#include "harness.h"

CASE(the_receiver_skips_its_exit_handlers) {
    struct end end = meet((struct shape){0});
    if (!first)
        post_receive(&end, 0, 64);
    barrier();
    if (!first) {
        complete(&end, IBV_WC_SUCCESS);
        _exit(0);
    }
    /* By then the receiver is polling, and so leaves its acknowledgment for a reply. */
    usleep(50000);
    struct ibv_sge message = piece(&end, 0, 64);
    post(&end, request(&end, IBV_WR_SEND, &message, 0));
    complete(&end, IBV_WC_SUCCESS);
    close_end(&end);
}

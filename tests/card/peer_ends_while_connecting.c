/* When a process dies with a request outstanding, the kernel sends a REJ for it (Linux, cm_destroy_id in cm.c). So a
 * server that has accepted frees its QP at once. */
#include "case.h"

static void client(struct peer server) {
    await(server);
    dial(own_ip(), NULL);
    pause();
}

int main(void) {
    struct peer peer = start(client);
    struct rdma_cm_id *listener = make_id();
    MUST(rdma_bind_addr(listener, AT(own_ip())) ?: rdma_listen(listener, 8));
    go(peer);
    struct rdma_cm_id *id = expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
    kill(peer.pid, SIGSTOP), waitpid(peer.pid, NULL, WUNTRACED); /* So that it never sees the answer. */
    answer(id);
    kill(peer.pid, SIGKILL);
    expect(id, RDMA_CM_EVENT_REJECTED);
}

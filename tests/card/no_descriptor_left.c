/* A card needs no descriptor to send, or to wait for a stopped peer. A server that has accepted all the sockets it may still works. */
#include "case.h"

#include <fcntl.h>
#include <sys/resource.h>

static void target(struct peer writer) {
    struct end end = make_end(open_first());
    meet(&end, writer);
    await(writer);
}

int main(void) {
    struct peer peer = start(target);
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}));
    struct end end = make_end(open_first());
    meet(&end, peer);
    while (open("/dev/null", O_RDONLY) >= 0) {}
    move_data(&end, "with no descriptor left");
    kill(peer.pid, SIGSTOP), waitpid(peer.pid, NULL, WUNTRACED);
    post(&end, IBV_WR_RDMA_WRITE);
    int status = completion(&end, 800);
    kill(peer.pid, SIGCONT);
    if (status < 0) status = completion(&end, limit_ms(3000));
    if (status) FAIL("a Write to a stopped peer to succeed, got %s", status_name(status));
}

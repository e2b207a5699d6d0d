/* A card opens nothing as it moves data, and keeps no state in files. So a program may close its standard streams, go on
 * printing to them, and point them at a log later. */
#include "case.h"

#include <fcntl.h>

int main(void) {
    int out = fcntl(STDOUT_FILENO, F_DUPFD, 3), null = open("/dev/null", O_RDWR);
    stdout = NEED(fdopen(out, "w"));
    for (int fd = 0; fd < 3; fd++) close(fd);
    struct end end = make_end(open_first());
    pair_with(&end);
    move_data(&end, "with no standard streams");
    struct rdma_cm_id *listener = make_id();
    MUST(rdma_bind_addr(listener, AT(own_ip())) ?: rdma_listen(listener, 8));
    if (ibv_create_cq(end.qp->context, -1, NULL, NULL, 0)) FAIL("a CQ of no size to be refused, got one");
    for (int fd = 0; fd < 3; fd++)
        if (fcntl(fd, F_GETFD) >= 0) NOTE("one at %d", fd);
    if (*notes) return verdict("no descriptor in a standard stream's place");

    for (int fd = 0; fd < 3; fd++) MUST(dup2(null, fd) < 0 ? errno : 0);
    move_data(&end, "with new standard streams");
    struct rdma_cm_id *id = dial(own_ip(), NULL);
    answer(expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST).id);
    expect(id, RDMA_CM_EVENT_ESTABLISHED);
}

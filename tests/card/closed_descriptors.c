/* A program may close every descriptor, as it does before exec. That disconnects its peers, and is the end of it: the
 * files that it opens next are its own, in its children too. */
#include "case.h"

#include <sys/stat.h>

enum { FILES = 60 };

static void check_files(void) {
    struct stat file;
    for (int fd = 4; fd < 4 + FILES; fd++)
        if (fstat(fd, &file) || file.st_size != SIZE || lseek(fd, 0, SEEK_CUR))
            FAIL("its file at descriptor %d to be untouched, got it read, written or closed", fd);
}
static void child(struct peer parent) { check_files(); }

static void client(struct peer server) {
    await(server);
    expect(dial(own_ip(), NULL), RDMA_CM_EVENT_ESTABLISHED);
    await(server);
    usleep(300000); /* Until the device is idle. */
    server.fd = dup2(server.fd, 3);
    closefrom(4);
    for (int i = 0; i < FILES; i++) MUST(ftruncate(memfd_create("own", 0), SIZE));
    await(server);
    finish(start(child));
    check_files();
    struct end end = make_end(open_first());
    pair_with(&end);
    move_data(&end, "on a device that was opened anew");
    check_files();
}

int main(void) {
    struct peer peer = start(client);
    struct rdma_cm_id *listener = make_id();
    MUST(rdma_bind_addr(listener, AT(own_ip())) ?: rdma_listen(listener, 8));
    go(peer);
    struct rdma_cm_id *id = expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
    answer(id);
    expect(id, RDMA_CM_EVENT_ESTABLISHED);
    go(peer);
    expect(id, RDMA_CM_EVENT_DISCONNECTED);
    rdma_disconnect(id), usleep(100000); /* A packet for the closed device. */
    go(peer), finish(peer);
}

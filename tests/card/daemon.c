/* A daemon forks, closes every descriptor, opens its own and forks again. Whatever the first process did with a card,
 * the last has those files, and can serve on the port that the first had. */
#include "case.h"

#include <fcntl.h>
#include <sys/stat.h>

enum { FILES = 60 };

static struct rdma_cm_id *listen_soon(void) {
    struct rdma_cm_id *id = make_id();
    in_addr_t ip = own_ip();
    for (int ms = limit_ms(2000); rdma_bind_addr(id, AT(ip)); ms -= 5, usleep(5000))
        if (ms < 0) FAIL("the port of a process that has ended, got %m");
    MUST(rdma_listen(id, 8));
    return id;
}

static void server(struct peer client) {
    listen_soon();
    if (fork()) exit(0);
    setsid();
    client.fd = dup2(client.fd, 3);
    closefrom(4);
    for (int i = 0; i < FILES; i++) open("/dev/null", O_RDONLY);
    if (fork()) exit(0);
    alarm(limit_ms(10));

    struct rdma_cm_id *listener = listen_soon();
    struct stat file;
    for (int fd = 4; fd < 4 + FILES; fd++)
        if (fstat(fd, &file) || !S_ISCHR(file.st_mode)) FAIL("its own file at descriptor %d, got another", fd);
    go(client);
    struct rdma_cm_id *id = expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
    answer(id);
    await(client);
    _exit(0);
}

int main(void) {
    struct peer daemon = start(server);
    await(daemon);
    struct rdma_cm_id *id = dial(own_ip(), NULL);
    expect(id, RDMA_CM_EVENT_ESTABLISHED);
    go(daemon);
    expect(id, RDMA_CM_EVENT_DISCONNECTED);
}

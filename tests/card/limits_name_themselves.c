/* A card's limits are far off, so a program that meets one of ours needs to be told which. */
#include "case.h"

#include <fcntl.h>
#include <sys/resource.h>

static int ends[2];

static void check(int wanted, const char *name) {
    char said[400] = "";
    if (errno != wanted) FAIL("%s, got %m", strerror(wanted));
    if (read(ends[0], said, sizeof said - 1) < 0 || !strstr(said, name)) FAIL("\"%s\", got \"%s\"", name, said);
}
#define USE_UP(call, wanted, name) ({ while (call) {} check(wanted, name); })

int main(void) {
    MUST(pipe2(ends, O_NONBLOCK));
    dup2(ends[1], STDERR_FILENO);
    struct end end = make_end(open_first());
    struct ibv_pd *pd = end.qp->pd;
    USE_UP(ibv_create_qp(pd, RC_ON(end.cq)), ENOMEM, "all 32768 QPs are in use");
    USE_UP(ibv_alloc_pd(pd->context), ENOMEM, "all 65536 protection domains");
    USE_UP(ibv_create_cq(pd->context, 1, NULL, NULL, 0), ENOMEM, "all 65536 completion queues");
    USE_UP(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {1, 1}}), ENOMEM, "all 32768 shared receive queues");
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}));
    USE_UP(rdma_create_event_channel(), EMFILE, "ulimit -n");
    USE_UP(ibv_create_comp_channel(pd->context), EMFILE, "ulimit -n");
}

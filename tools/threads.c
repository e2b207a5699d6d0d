// Times Writes by several threads of one process. Each has two QPs that are connected to each other, and a CQ for each.
// All share one context and one protection domain.
//
//   threads COUNT MAKER BYTES SECONDS      prints the millions of Writes a second, of all threads together
//
// MAKER is `worker` if each thread makes its own QPs, or `main` if the main thread makes them all first.
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MAX_THREADS = 64, DEPTH = 128, SIGNAL_EVERY = 16 };

#define MUST(call) \
    if (!(call)) perror("threads: " #call), exit(1)

struct worker {
    pthread_t thread;
    struct ibv_qp *qps[2];
    struct ibv_mr *memory; // the source, then the target
    double rate;
};

static struct ibv_pd *pd;
static size_t bytes;
static pthread_barrier_t all_ready;
static atomic_bool is_over;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void connect_to(struct ibv_qp *qp, uint32_t peer) {
    struct ibv_port_attr port;
    struct ibv_qp_attr it = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                             .dest_qp_num = peer, .ah_attr = {.is_global = 1, .port_num = 1, .grh.hop_limit = 64},
                             .timeout = 14, .retry_cnt = 7, .rnr_retry = 7};
    MUST(!ibv_query_port(pd->context, 1, &port) && !ibv_query_gid(pd->context, 1, 0, &it.ah_attr.grh.dgid));
    MUST(!ibv_modify_qp(qp, &it, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    it.qp_state = IBV_QPS_RTR, it.path_mtu = port.active_mtu;
    MUST(!ibv_modify_qp(qp, &it, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    it.qp_state = IBV_QPS_RTS;
    MUST(!ibv_modify_qp(qp, &it, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                                     IBV_QP_MAX_QP_RD_ATOMIC));
}

static void prepare(struct worker *worker) {
    char *memory = aligned_alloc(4096, (2 * bytes + 4095) / 4096 * 4096);
    MUST(memory);
    memset(memory, 0xA5, bytes), memset(memory + bytes, 0, bytes);
    MUST(worker->memory = ibv_reg_mr(pd, memory, 2 * bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
    for (int end = 0; end < 2; end++) {
        struct ibv_cq *cq = ibv_create_cq(pd->context, DEPTH, NULL, NULL, 0);
        struct ibv_qp_init_attr it = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {DEPTH, 1, 1, 1}};
        MUST(cq && (worker->qps[end] = ibv_create_qp(pd, &it)));
    }
    for (int end = 0; end < 2; end++) connect_to(worker->qps[end], worker->qps[!end]->qp_num);
}

static void *work(void *argument) {
    struct worker *worker = argument;
    if (!worker->memory) prepare(worker);
    char *source = worker->memory->addr;
    struct ibv_sge sge = {(uintptr_t)source, bytes, worker->memory->lkey};
    struct ibv_send_wr *refused, write = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
                                          .wr.rdma = {sge.addr + bytes, worker->memory->rkey}};
    long posted = 0, completed = 0;
    pthread_barrier_wait(&all_ready);
    double start = now();
    while (!is_over || completed < posted || !completed) {
        while (posted - completed < DEPTH && (!is_over || posted % SIGNAL_EVERY || !posted)) {
            write.send_flags = ++posted % SIGNAL_EVERY ? 0 : IBV_SEND_SIGNALED;
            MUST(!ibv_post_send(worker->qps[0], &write, &refused));
        }
        struct ibv_wc done[DEPTH / SIGNAL_EVERY];
        int count = ibv_poll_cq(worker->qps[0]->send_cq, DEPTH / SIGNAL_EVERY, done);
        MUST(count >= 0);
        for (int i = 0; i < count; i++, completed += SIGNAL_EVERY) MUST(done[i].status == IBV_WC_SUCCESS);
    }
    worker->rate = completed / (now() - start);
    MUST(!memcmp(source, source + bytes, bytes));
    return NULL;
}

int main(int argc, char **argv) {
    static struct worker workers[MAX_THREADS];
    int count = argc == 5 ? atoi(argv[1]) : 0;
    if (count < 1 || count > MAX_THREADS || (strcmp(argv[2], "worker") && strcmp(argv[2], "main")) || atol(argv[3]) < 1)
        return fprintf(stderr, "usage: threads COUNT worker|main BYTES SECONDS\n"), 2;
    bytes = atol(argv[3]);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context;
    MUST(devices && devices[0] && (context = ibv_open_device(devices[0])) && (pd = ibv_alloc_pd(context)));
    pthread_barrier_init(&all_ready, NULL, count + 1);
    for (int i = 0; i < count && !strcmp(argv[2], "main"); i++) prepare(&workers[i]);
    for (int i = 0; i < count; i++) MUST(!pthread_create(&workers[i].thread, NULL, work, &workers[i]));
    pthread_barrier_wait(&all_ready);
    usleep(atof(argv[4]) * 1e6);
    is_over = 1;
    double rate = 0;
    for (int i = 0; i < count; i++) pthread_join(workers[i].thread, NULL), rate += workers[i].rate;
    printf("%.4f\n", rate / 1e6);
}

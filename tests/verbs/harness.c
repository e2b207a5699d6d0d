/* Runs one named case: `cases NAME`, or `cases NAME first` and `cases NAME second` in one directory. */
#include "harness.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>

bool first;

static struct {
    const char *name;
    void (*run)(void);
} cases[128];
static size_t case_count;
static int to_peer, from_peer;

void add_case(const char *name, void (*run)(void)) {
    CHECK(case_count < COUNT(cases));
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

int main(int argc, char **argv) {
    CHECK(argc >= 2);
    if (argc > 2) {
        /* The test makes these two FIFOs. Both processes open them in the same order. */
        first = !strcmp(argv[2], "first");
        int there = open("there", first ? O_WRONLY : O_RDONLY), back = open("back", first ? O_RDONLY : O_WRONLY);
        to_peer = first ? there : back;
        from_peer = first ? back : there;
    }
    for (size_t i = 0; i < case_count; i++) {
        if (!strcmp(cases[i].name, argv[1])) {
            cases[i].run();
            return 0;
        }
    }
    CHECK(!"a case of that name");
}

void fail(const char *file, int line, const char *what, long long found, long long wanted) {
    fprintf(stderr, "%s:%d: %s is %lld, not %lld (errno: %m)\n", file, line, what, found, wanted);
    exit(1);
}

void equal(const char *file, int line, const char *what, long long found, long long wanted) {
    if (found != wanted)
        fail(file, line, what, found, wanted);
}

struct ibv_context *open_context(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    CHECK(context);
    ibv_free_device_list(devices);
    return context;
}

struct ibv_srq *create_xrc_srq(struct ibv_pd *pd, struct ibv_xrcd *xrcd, struct ibv_cq *cq) {
    uint32_t mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    struct ibv_srq_init_attr_ex attr = {NULL, {DEPTH, 1, 0}, mask, IBV_SRQT_XRC, pd, xrcd, cq};
    return ibv_create_srq_ex(pd->context, &attr);
}

static void add_xrc_target(struct end *end) {
    struct ibv_xrcd_init_attr domain = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
    CHECK(end->xrcd = ibv_open_xrcd(end->context, &domain));
    CHECK(end->srq = create_xrc_srq(end->pd, end->xrcd, end->cq));
    struct ibv_qp_init_attr_ex qp = {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = end->xrcd};
    CHECK(end->target = ibv_create_qp_ex(end->context, &qp));
}

struct end open_end(struct shape shape) {
    struct end end = {.context = open_context(), .gid_index = shape.gid_index ?: CHOICE(0, 1)};
    struct ibv_port_attr port;
    EQUAL(ibv_query_port(end.context, 1, &port), 0);
    end.mtu = 128 << port.active_mtu;
    CHECK(end.pd = ibv_alloc_pd(end.context));
    CHECK(end.channel = ibv_create_comp_channel(end.context));
    struct ibv_cq_init_attr_ex cq = {
        .cqe = 4 * DEPTH,
        .channel = end.channel,
        .wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
    };
    struct ibv_device_attr_ex device;
    EQUAL(ibv_query_device_ex(end.context, NULL, &device), 0);
    if (!device.completion_timestamp_mask)
        cq.wc_flags = IBV_WC_STANDARD_FLAGS;
    CHECK(end.cq_ex = ibv_create_cq_ex(end.context, &cq));
    end.cq = ibv_cq_ex_to_cq(end.cq_ex);
    CHECK(end.buffer = calloc(1, BUFFER));
    CHECK(end.mr = ibv_reg_mr(end.pd, end.buffer, BUFFER, ALL_ACCESS | IBV_ACCESS_MW_BIND));
    if (shape.shared_receive)
        CHECK(end.srq = ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1, 0}}));
    struct ibv_qp_init_attr_ex qp = {
        .send_cq = end.cq,
        .recv_cq = end.cq,
        .srq = end.srq,
        .cap = {DEPTH, DEPTH, 2, 2, 64},
        .qp_type = shape.type ?: IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = end.pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND | (shape.type == IBV_QPT_UD ? 0 : IBV_QP_EX_WITH_RDMA_WRITE),
    };
    CHECK(end.qp = ibv_create_qp_ex(end.context, &qp));
    if (shape.type == IBV_QPT_XRC_SEND)
        add_xrc_target(&end);
    return end;
}

void close_end(struct end *end) {
    EQUAL(ibv_destroy_qp(end->qp), 0);
    CHECK(!end->ah || !ibv_destroy_ah(end->ah));
    CHECK(!end->srq || !ibv_destroy_srq(end->srq));
    CHECK(!end->target || !ibv_destroy_qp(end->target));
    CHECK(!end->xrcd || !ibv_close_xrcd(end->xrcd));
    EQUAL(ibv_dereg_mr(end->mr), 0);
    EQUAL(ibv_destroy_cq(end->cq), 0);
    EQUAL(ibv_destroy_comp_channel(end->channel), 0);
    EQUAL(ibv_dealloc_pd(end->pd), 0);
    EQUAL(ibv_close_device(end->context), 0);
    free(end->buffer);
}

struct address address_of(const struct end *end) {
    struct address address = {.buffer = (uintptr_t)end->buffer, .qpn = end->qp->qp_num, .rkey = end->mr->rkey};
    address.target_qpn = (end->target ?: end->qp)->qp_num;
    EQUAL(ibv_query_gid(end->context, 1, end->gid_index, &address.gid), 0);
    if (end->target)
        EQUAL(ibv_get_srq_num(end->srq, &address.srq_number), 0);
    return address;
}

static void connect_qp(struct end *end, struct ibv_qp *qp, struct address peer, uint32_t peer_qpn) {
    struct ibv_qp_attr attr = {
        .path_mtu = __builtin_ctz(end->mtu) - 7,
        .qkey = QKEY,
        /* Every test's sequence numbers wrap. */
        .rq_psn = 0xfffff0,
        .sq_psn = 0xfffff0,
        .dest_qp_num = peer_qpn,
        .qp_access_flags = ALL_ACCESS | ACCESS_FLUSH_GLOBAL | ACCESS_FLUSH_PERSISTENT,
        .ah_attr = {.grh = {.dgid = peer.gid, .sgid_index = end->gid_index}, .is_global = 1, .port_num = 1},
        .max_rd_atomic = 16,
        .max_dest_rd_atomic = 16,
        .min_rnr_timer = 12,
        .port_num = 1,
        .timeout = 18,
        .retry_cnt = 7,
        .rnr_retry = 7,
    };
    int ud = qp->qp_type == IBV_QPT_UD, rc = !ud && qp->qp_type != IBV_QPT_UC;
    int masks[] = {
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS),
        (ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
            (rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0),
        IBV_QP_SQ_PSN | (rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0),
    };
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        EQUAL(ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state - IBV_QPS_INIT]), 0);
    if (ud)
        CHECK(end->ah = ibv_create_ah(end->pd, &attr.ah_attr));
}

void connect_to(struct end *end, struct address peer) {
    connect_qp(end, end->qp, peer, peer.target_qpn);
    if (end->target)
        connect_qp(end, end->target, peer, peer.qpn);
    end->peer = peer;
}

void open_pair(struct end *a, struct end *b, struct shape shape) {
    *a = open_end(shape);
    *b = open_end(shape);
    connect_to(a, address_of(b));
    connect_to(b, address_of(a));
}

static void exchange(void *bytes, size_t length) {
    EQUAL(write(to_peer, bytes, length), length);
    EQUAL(read(from_peer, bytes, length), length);
}

void barrier(void) { exchange(&(char){0}, 1); }

struct end meet(struct shape shape) {
    struct end end = open_end(shape);
    struct address address = address_of(&end);
    exchange(&address, sizeof address);
    connect_to(&end, address);
    barrier();
    return end;
}

struct ibv_sge piece(const struct end *end, size_t offset, uint32_t length) {
    return (struct ibv_sge){(uintptr_t)end->buffer + offset, length, end->mr->lkey};
}

struct ibv_send_wr request(const struct end *end, enum ibv_wr_opcode opcode, struct ibv_sge *sge, size_t offset) {
    struct ibv_send_wr wr = {.sg_list = sge, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED};
    wr.qp_type.xrc.remote_srqn = end->peer.srq_number;
    if (end->ah) {
        wr.wr.ud.ah = end->ah;
        wr.wr.ud.remote_qpn = end->peer.qpn;
        wr.wr.ud.remote_qkey = QKEY;
    } else if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
        wr.wr.atomic.remote_addr = end->peer.buffer + offset;
        wr.wr.atomic.rkey = end->peer.rkey;
    } else {
        wr.wr.rdma.remote_addr = end->peer.buffer + offset;
        wr.wr.rdma.rkey = end->peer.rkey;
    }
    return wr;
}

void post(struct end *end, struct ibv_send_wr wr) {
    struct ibv_send_wr *bad;
    EQUAL(ibv_post_send(end->qp, &wr, &bad), 0);
}

void post_receive(struct end *end, size_t offset, uint32_t length) {
    struct ibv_sge sge = piece(end, offset, length);
    struct ibv_recv_wr wr = {.wr_id = offset, .sg_list = &sge, .num_sge = 1}, *bad;
    EQUAL(end->srq ? ibv_post_srq_recv(end->srq, &wr, &bad) : ibv_post_recv(end->qp, &wr, &bad), 0);
}

struct ibv_wc complete(struct end *end, enum ibv_wc_status status) {
    struct ibv_wc wc;
    int found;
    while (!(found = ibv_poll_cq(end->cq, 1, &wc)))
        sched_yield();
    EQUAL(found, 1);
    EQUAL(wc.status, status);
    return wc;
}

bool readable(int fd, int timeout_ms) { return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms) == 1; }

struct ibv_async_event await_event(struct ibv_context *context, enum ibv_event_type type) {
    struct ibv_async_event event;
    do {
        CHECK(readable(context->async_fd, 30000));
        EQUAL(ibv_get_async_event(context, &event), 0);
        ibv_ack_async_event(&event);
    } while (event.event_type != type);
    return event;
}

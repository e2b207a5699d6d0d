/* A server and a client that provoke each error that a peer can cause, through the synchronous API. */
#include "ids.h"

enum scenario { REFUSAL = 1, NEVER_READY, LATE_RECEIVE, BAD_KEY, OUT_OF_BOUNDS, NO_RIGHT, SHALLOW_READS, LAST };
enum { PIECE = 5000, DEPTH_GRANTED = 2, RNR_TIMER_640_US = 12 };

struct region {
    uint64_t address;
    uint32_t rkey;
};

static const char PORT[] = "7500", EXCUSE[] = "not today";
static uint8_t memory[READS * PIECE] __attribute__((aligned(8)));

static uint8_t pattern(size_t index) { return index % 251; }

static void answer(struct rdma_cm_id *id, enum scenario scenario)
{
    for (size_t i = 0; i < sizeof memory; i++)
        memory[i] = pattern(i);
    int access = scenario == NO_RIGHT ? ALL_ACCESS & ~IBV_ACCESS_REMOTE_ATOMIC : ALL_ACCESS;
    struct ibv_mr *mr = ibv_reg_mr(id->pd, memory, sizeof memory, access);
    CHECK(mr);
    struct region region = {(uintptr_t)memory, mr->rkey};
    struct rdma_conn_param param = {&region, sizeof region, .responder_resources = DEPTH_GRANTED};
    param.rnr_retry_count = scenario == LATE_RECEIVE ? 7 : 0;
    EQUAL(rdma_accept(id, &param), 0);
    if (scenario == LATE_RECEIVE) {
        struct ibv_wc wc;
        EQUAL(ibv_modify_qp(id->qp, &(struct ibv_qp_attr){.min_rnr_timer = RNR_TIMER_640_US}, IBV_QP_MIN_RNR_TIMER), 0);
        usleep(100000);
        EQUAL(rdma_post_recv(id, NULL, memory, PIECE, mr), 0);
        EQUAL(rdma_get_recv_comp(id, &wc), 1);
        EQUAL(wc.status, IBV_WC_SUCCESS);
        CHECK(wc.byte_len == PIECE && memory[0] == 0xAB && memory[PIECE - 1] == 0xAB);
    }
    struct rdma_cm_event *event;
    EQUAL(rdma_get_cm_event(id->channel, &event), 0);
    EQUAL(event->event, RDMA_CM_EVENT_DISCONNECTED);
    rdma_ack_cm_event(event);
    if (scenario == BAD_KEY)
        EQUAL(memory[1], pattern(1));
    EQUAL(ibv_dereg_mr(mr), 0);
}

CASE(serve)
{
    struct rdma_cm_id *listener, *id;
    struct ibv_qp_init_attr attr = small_qp(IBV_QPT_RC);
    struct rdma_addrinfo *address = lookup(PORT, RAI_PASSIVE, RDMA_PS_TCP);
    EQUAL(rdma_create_ep(&listener, address, NULL, &attr), 0);
    rdma_freeaddrinfo(address);
    EQUAL(rdma_listen(listener, 0), 0);
    puts("listening");
    fflush(stdout);
    for (enum scenario scenario = 0; scenario != LAST; rdma_destroy_ep(id)) {
        EQUAL(rdma_get_request(listener, &id), 0);
        scenario = *(const uint8_t *)id->event->param.conn.private_data;
        if (scenario > REFUSAL && scenario <= LAST)
            answer(id, scenario);
        else
            EQUAL(rdma_reject(id, EXCUSE, sizeof EXCUSE), 0);
    }
    rdma_destroy_ep(listener);
}

static struct rdma_cm_id *endpoint(const char *port)
{
    struct rdma_cm_id *id;
    struct ibv_qp_init_attr attr = small_qp(IBV_QPT_RC);
    struct rdma_addrinfo *address = lookup(port, 0, RDMA_PS_TCP);
    EQUAL(rdma_create_ep(&id, address, NULL, &attr), 0);
    rdma_freeaddrinfo(address);
    return id;
}

static void expect(struct rdma_cm_id *id, enum ibv_wc_status status)
{
    struct ibv_wc wc;
    EQUAL(rdma_get_send_comp(id, &wc), 1);
    EQUAL(wc.status, status);
}

static void add_one(struct rdma_cm_id *id, struct ibv_mr *mr, struct region region)
{
    struct ibv_sge sge = {(uintptr_t)memory, 8, mr->lkey};
    struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD}, *bad;
    wr.wr.atomic.remote_addr = region.address;
    wr.wr.atomic.rkey = region.rkey;
    wr.wr.atomic.compare_add = 1;
    EQUAL(ibv_post_send(id->qp, &wr, &bad), 0);
}

static void provoke(enum scenario scenario)
{
    struct rdma_cm_id *id = endpoint(PORT);
    struct ibv_mr *mr = rdma_reg_msgs(id, memory, sizeof memory);
    CHECK(mr);
    memset(memory, 0xAB, sizeof memory);
    uint8_t name = scenario;
    struct rdma_conn_param param = {&name, 1, .initiator_depth = 16, .retry_count = 7};
    EQUAL(rdma_connect(id, &param), 0);
    struct region region;
    memcpy(&region, id->event->param.conn.private_data, sizeof region);
    switch (scenario) {
    case NEVER_READY:
    case LATE_RECEIVE:
        EQUAL(rdma_post_send(id, NULL, memory, PIECE, mr, 0), 0);
        expect(id, scenario == NEVER_READY ? IBV_WC_RNR_RETRY_EXC_ERR : IBV_WC_SUCCESS);
        break;
    case BAD_KEY:
        EQUAL(rdma_post_write(id, NULL, memory, 64, mr, 0, region.address, region.rkey ^ 1), 0);
        expect(id, IBV_WC_REM_ACCESS_ERR);
        break;
    case OUT_OF_BOUNDS:
        EQUAL(rdma_post_read(id, NULL, memory, 64, mr, 0, region.address + sizeof memory - 63, region.rkey), 0);
        expect(id, IBV_WC_REM_ACCESS_ERR);
        break;
    case NO_RIGHT:
        add_one(id, mr, region);
        expect(id, IBV_WC_REM_ACCESS_ERR);
        break;
    case SHALLOW_READS:
        EQUAL(attributes_of(id->qp).max_rd_atomic, DEPTH_GRANTED);
        for (size_t at = 0; at < sizeof memory; at += PIECE)
            EQUAL(rdma_post_read(id, NULL, memory + at, PIECE, mr, 0, region.address + at, region.rkey), 0);
        for (int i = 0; i < READS; i++)
            expect(id, IBV_WC_SUCCESS);
        for (size_t i = 0; i < sizeof memory; i++)
            EQUAL(memory[i], pattern(i));
        break;
    default:
        for (uint64_t i = 0, found; i < 3; i++) {
            add_one(id, mr, region);
            expect(id, IBV_WC_SUCCESS);
            memcpy(&found, memory, sizeof found);
            EQUAL(found, 0x0706050403020100 + i);
        }
    }
    EQUAL(rdma_disconnect(id), 0);
    EQUAL(rdma_dereg_mr(mr), 0);
    rdma_destroy_ep(id);
}

static void be_refused(const char *port, int reason, const char *excuse)
{
    struct rdma_cm_id *id = endpoint(port);
    FAILS(rdma_connect(id, &(struct rdma_conn_param){&(uint8_t){REFUSAL}, 1}), ECONNREFUSED);
    EQUAL(id->event->event, RDMA_CM_EVENT_REJECTED);
    EQUAL(id->event->status, reason);
    EQUAL(strcmp(id->event->param.conn.private_data, excuse), 0);
    rdma_destroy_ep(id);
}

CASE(provoke_faults)
{
    be_refused("7501", NO_LISTENER, "");
    be_refused(PORT, CONSUMER, EXCUSE);
    for (enum scenario scenario = NEVER_READY; scenario <= LAST; scenario++)
        provoke(scenario);
}

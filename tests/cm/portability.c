/* What Linux refuses, and so does veroce under a profile. With $LENIENT set, the same calls must work. Each case prints
 * the verbs that --check should report. */
#include "ids.h"

#include <arpa/inet.h>
#include <sys/mman.h>

#define IS_LENIENT (getenv("LENIENT") != NULL)
#define REFUSED_BY_LINUX(works, number) (errno = 0, EQUAL(!!(works), IS_LENIENT), CHECK(IS_LENIENT || errno == (number)))

static int modify(struct ibv_qp *qp, struct ibv_qp_attr attr, int mask)
{
    return errno = ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask);
}

CASE(regions_that_linux_cannot_pin)
{
    struct ibv_pd *pd = ibv_alloc_pd(open_context());
    char *page = mmap(NULL, 64, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    puts("ibv_reg_mr ibv_reg_mr ibv_reg_mr");
    REFUSED_BY_LINUX(ibv_reg_mr(pd, page, 0, 0), EINVAL);
    REFUSED_BY_LINUX(ibv_reg_mr_iova(pd, page, 8, 8, 0), EINVAL);
    REFUSED_BY_LINUX(ibv_reg_mr(pd, page, 8, IBV_ACCESS_MW_BIND), EFAULT);
}

CASE(regions_that_it_can)
{
    struct ibv_pd *pd = ibv_alloc_pd(open_context());
    char *page = mmap(NULL, 64, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(ibv_reg_mr(pd, page + 8, 0, 0) && ibv_reg_mr_iova(pd, page + 8, 8, 8, 0) && ibv_reg_mr(pd, page, 8, IBV_ACCESS_MW_BIND));
}

CASE(a_new_qp_goes_neither_to_the_error_state_nor_to_a_privileged_qkey)
{
    CHECK(geteuid() || !setuid(65534));
    struct end a = open_end((struct shape){.type = IBV_QPT_UD}), b = open_end((struct shape){0});
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .qkey = 1u << 31, .port_num = 1};
    puts("ibv_modify_qp ibv_modify_qp");
    REFUSED_BY_LINUX(!modify(a.qp, attr, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY), EPERM);
    REFUSED_BY_LINUX(!modify(b.qp, (struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, 0), EINVAL);
}

CASE(a_multicast_datagram_shows_no_way_back)
{
    uint8_t header[GRH] = {[20] = 0x45, [32] = 10, 0, 0, 1, 239, 1, 1, 1};
    struct ibv_context *context = open_context();
    struct ibv_wc wc = {.wc_flags = IBV_WC_GRH};
    puts("ibv_init_ah_from_wc");
    REFUSED_BY_LINUX(!ibv_init_ah_from_wc(context, 1, &wc, (struct ibv_grh *)header, &(struct ibv_ah_attr){0}), EINVAL);
}

/* A handle is looked up in one context. Linux takes any object that has its number there, so these have high numbers. */
CASE(a_qp_takes_no_queue_of_another_context)
{
    struct end a = open_end((struct shape){0}), b = open_end((struct shape){0});
    for (int i = 0; i < 16; i++)
        CHECK(ibv_alloc_pd(b.context));
    struct ibv_cq *cq = ibv_create_cq(b.context, DEPTH, NULL, NULL, 0);
    struct ibv_srq *srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){.attr = {1, 1}});
    struct ibv_qp_init_attr mixed[] = {
        {.send_cq = a.cq, .recv_cq = cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC},
        {.send_cq = a.cq, .recv_cq = a.cq, .srq = srq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC},
        {.send_cq = cq, .recv_cq = a.cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC},
    };
    puts("ibv_create_qp");
    for (size_t i = 0; i < COUNT(mixed); i++)
        REFUSED_BY_LINUX(a.qp = ibv_create_qp(a.pd, &mixed[i]), CHOICE(EINVAL, ENOENT));
    if (IS_LENIENT) {
        struct ibv_sge sge = piece(&a, 0, 8);
        connect_to(&a, address_of(&a));
        post(&a, request(&a, IBV_WR_RDMA_WRITE, &sge, 8));
        complete(&(struct end){.cq = cq}, IBV_WC_SUCCESS);
    }
}

static struct sockaddr *at(const char *ip)
{
    static struct sockaddr_in address;
    address = (struct sockaddr_in){AF_INET, htons(7502), {inet_addr(ip)}};
    return (struct sockaddr *)&address;
}

static struct rdma_cm_id *id_on_a_channel(enum rdma_port_space space)
{
    struct rdma_cm_id *id;
    EQUAL(rdma_create_id(rdma_create_event_channel(), &id, NULL, space), 0);
    return id;
}

/* The id of the next event, which must be of this type. */
static struct rdma_cm_id *await(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    CHECK(readable(id->channel->fd, 30000) && !rdma_get_cm_event(id->channel, &event));
    EQUAL(event->event, type);
    id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

static struct rdma_cm_id *routed(enum rdma_port_space space)
{
    struct rdma_cm_id *id = id_on_a_channel(space);
    CHECK(!rdma_resolve_addr(id, NULL, at(getenv("ADDRESS")), 2000) && await(id, RDMA_CM_EVENT_ADDR_RESOLVED));
    CHECK(!rdma_resolve_route(id, 2000) && await(id, RDMA_CM_EVENT_ROUTE_RESOLVED));
    return id;
}

CASE(a_group_is_joined_before_a_route_is_resolved)
{
    struct rdma_cm_id *id = routed(RDMA_PS_UDP);
    puts("rdma_join_multicast");
    REFUSED_BY_LINUX(!rdma_join_multicast(id, at("239.1.1.1"), NULL), EINVAL);
}

/* The host must have no default route. */
CASE(the_lack_of_a_route_fails_the_call)
{
    struct rdma_cm_id *id = id_on_a_channel(RDMA_PS_TCP);
    REFUSED_BY_LINUX(!rdma_resolve_addr(id, NULL, at("192.0.2.1"), 2000), ENETUNREACH);
    CHECK(IS_LENIENT ? await(id, RDMA_CM_EVENT_ADDR_ERROR) == id : !readable(id->channel->fd, 0));
}

/* cm_send_dreq_locked. The client has no QP of librdmacm's, and so confirms only when it is told to. */
CASE(a_disconnection_before_the_confirmation_tells_no_peer)
{
    struct rdma_cm_id *listener = id_on_a_channel(RDMA_PS_TCP);
    EQUAL(rdma_bind_addr(listener, at(getenv("ADDRESS"))) || rdma_listen(listener, 1), 0);
    struct rdma_cm_id *client = routed(RDMA_PS_TCP);
    EQUAL(rdma_connect(client, &(struct rdma_conn_param){.qp_num = 77}), 0);
    struct rdma_cm_id *server = await(listener, RDMA_CM_EVENT_CONNECT_REQUEST);
    struct ibv_qp_init_attr attr = small_qp(IBV_QPT_RC);
    EQUAL(rdma_create_qp(server, NULL, &attr) || rdma_accept(server, NULL), 0);
    await(client, RDMA_CM_EVENT_CONNECT_RESPONSE);
    puts("rdma_disconnect");
    CHECK(!rdma_disconnect(server) && attributes_of(server->qp).qp_state == IBV_QPS_ERR);
    if (!IS_LENIENT) {
        CHECK(!rdma_establish(client) && await(server, RDMA_CM_EVENT_ESTABLISHED) && !readable(client->channel->fd, 0));
        EQUAL(rdma_disconnect(server), 0);
    }
    await(client, RDMA_CM_EVENT_DISCONNECTED);
}

/* The cases from here on need what Soft-RoCE 6.1 or rdma-core 44 lacks, or would hang there. */

CASE(no_other_object_takes_one_of_another_context)
{
    struct end a = open_end((struct shape){0}), b = open_end((struct shape){0});
    puts("ibv_create_qp ibv_create_srq ibv_alloc_parent_domain ibv_create_cq ibv_reg_dm_mr ibv_rereg_mr");
    struct ibv_qp_init_attr_ex qp = {.send_cq = b.cq, .recv_cq = b.cq, .qp_type = IBV_QPT_RC, .pd = b.pd};
    qp.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    REFUSED_BY_LINUX(ibv_create_qp_ex(a.context, &qp), EINVAL);
    struct ibv_srq_init_attr_ex srq = {.attr = {1, 1}, .comp_mask = IBV_SRQ_INIT_ATTR_PD, .pd = b.pd};
    REFUSED_BY_LINUX(verbs_get_ctx(a.context)->create_srq_ex(a.context, &srq), EINVAL);
    struct ibv_parent_domain_init_attr wrapped = {.pd = b.pd};
    REFUSED_BY_LINUX(ibv_alloc_parent_domain(a.context, &wrapped), EINVAL);
    struct ibv_td *td = ibv_alloc_td(b.context, &(struct ibv_td_init_attr){0});
    CHECK(td);
    REFUSED_BY_LINUX(ibv_alloc_parent_domain(a.context, &(struct ibv_parent_domain_init_attr){.pd = a.pd, .td = td}), EINVAL);
    struct ibv_cq_init_attr_ex cq = {.cqe = 1, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD};
    CHECK(cq.parent_domain = ibv_alloc_parent_domain(b.context, &wrapped));
    REFUSED_BY_LINUX(ibv_create_cq_ex(a.context, &cq), EINVAL);
    struct ibv_dm *dm = ibv_alloc_dm(b.context, &(struct ibv_alloc_dm_attr){.length = 8});
    REFUSED_BY_LINUX(ibv_reg_dm_mr(a.pd, dm, 0, 8, IBV_ACCESS_ZERO_BASED), EINVAL);
    REFUSED_BY_LINUX(!ibv_rereg_mr(a.mr, IBV_REREG_MR_CHANGE_PD, b.pd, NULL, 0, 0), EINVAL);
    CHECK(a.mr->pd == (IS_LENIENT ? b.pd : a.pd));
}

CASE(an_acknowledgment_too_many_is_only_reported)
{
    struct ibv_cq *cq = ibv_create_cq(open_context(), 1, NULL, NULL, 0);
    puts("ibv_destroy_cq");
    ibv_ack_cq_events(cq, 1);
    EQUAL(ibv_destroy_cq(cq), 0);
}

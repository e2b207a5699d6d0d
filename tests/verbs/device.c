/* The device as a whole: its addresses, limits and events, under threads and fork. */
#include "harness.h"

#include <sys/wait.h>

static void ping(struct end *from, struct end *to) {
    struct ibv_sge sge = piece(from, 0, 8);
    post_receive(to, 0, GRH + 8);
    post(from, request(from, IBV_WR_SEND, &sge, 0));
    complete(from, IBV_WC_SUCCESS);
}

CASE(every_gid_carries_traffic) {
    struct ibv_context *context = open_context();
    struct ibv_gid_entry entries[64];
    ssize_t count = ibv_query_gid_table(context, entries, COUNT(entries), 0);
    CHECK(count >= 2);
    for (int i = 0; i < 2 * count; i++) {
        struct end a, b;
        struct shape shape = {.type = i % 2 ? IBV_QPT_UD : IBV_QPT_RC, .gid_index = entries[i / 2].gid_index};
        open_pair(&a, &b, shape);
        ping(&a, &b);
        struct ibv_wc wc = complete(&b, IBV_WC_SUCCESS);
        if (b.ah) {
            /* The reply finds its way from the header that came with the request. */
            EQUAL(ibv_destroy_ah(b.ah), 0);
            CHECK(b.ah = ibv_create_ah_from_wc(b.pd, &wc, (struct ibv_grh *)b.buffer, 1));
        }
        ping(&b, &a);
        complete(&a, IBV_WC_SUCCESS);
        close_end(&a);
        close_end(&b);
    }
    EQUAL(ibv_close_device(context), 0);
}

CASE(a_group_reaches_its_members_and_no_one_else) {
    static const union ibv_gid groups[] = {
        {.raw = {[10] = 0xff, 0xff, 239, 1, 2, 3}},
        {.raw = {0xff, 0x05, [15] = 7}},
    };
    for (int gid_index = 0; gid_index < 2; gid_index++) {
        struct end ends[3], *sender = ends;
        for (int i = 0; i < 3; i++) {
            ends[i] = open_end((struct shape){.type = IBV_QPT_UD, .gid_index = gid_index});
            connect_to(&ends[i], (struct address){.gid = groups[gid_index], .qpn = 0xffffff});
            EQUAL(i ? ibv_attach_mcast(ends[i].qp, &groups[gid_index], 0) : 0, 0);
            post_receive(&ends[i], 0, GRH + 8);
        }
        for (int members = 2; members; members--) {
            ping(sender, &ends[1]);
            for (int i = 1; i <= members; i++)
                EQUAL(complete(&ends[i], IBV_WC_SUCCESS).src_qp, sender->qp->qp_num);
            for (int i = 0; i < 3; i++)
                EQUAL(ibv_poll_cq(ends[i].cq, 1, &(struct ibv_wc){0}), 0);
            EQUAL(ibv_detach_mcast(ends[members].qp, &groups[gid_index], 0), 0);
            post_receive(&ends[2], 0, GRH + 8);
        }
        for (int i = 0; i < 3; i++)
            close_end(&ends[i]);
    }
}

CASE(reported_limits_hold_exactly) {
    struct end end = open_end((struct shape){0});
    struct ibv_device_attr most;
    EQUAL(ibv_query_device(end.context, &most), 0);
    struct ibv_qp_cap full = {most.max_qp_wr, most.max_qp_wr, most.max_sge, most.max_sge, 0};
    struct ibv_qp_init_attr init = {.send_cq = end.cq, .recv_cq = end.cq, .qp_type = IBV_QPT_RC};
    uint32_t *caps[] = {&init.cap.max_send_wr, &init.cap.max_recv_wr, &init.cap.max_send_sge, &init.cap.max_recv_sge};
    for (size_t i = 0; i < COUNT(caps); i++) {
        init.cap = full;
        ++*caps[i];
        REFUSED(ibv_create_qp(end.pd, &init), EINVAL);
    }
    init.cap = full;
    struct ibv_qp *qp = ibv_create_qp(end.pd, &init);
    CHECK(qp && !ibv_destroy_qp(qp));

    REFUSED(ibv_create_cq(end.context, most.max_cqe + 1, NULL, NULL, 0), EINVAL);
    struct ibv_srq_init_attr shared = {.attr = {most.max_srq_wr + 1, most.max_srq_sge, 0}};
    REFUSED(ibv_create_srq(end.pd, &shared), EINVAL);
    shared.attr.max_wr--;
    struct ibv_srq *srq = ibv_create_srq(end.pd, &shared);
    CHECK(srq && !ibv_destroy_srq(srq));

    struct ibv_pd **pds = calloc(most.max_pd, sizeof *pds);
    for (int i = 1; i < most.max_pd; i++)
        CHECK(pds[i] = ibv_alloc_pd(end.context));
    REFUSED(ibv_alloc_pd(end.context), ENOMEM);
    for (int i = 1; i < most.max_pd; i++)
        EQUAL(ibv_dealloc_pd(pds[i]), 0);
    free(pds);
    init.cap = (struct ibv_qp_cap){.max_inline_data = 1 << 20};
    REFUSED(ibv_create_qp(end.pd, &init), EINVAL);
    close_end(&end);
}

CASE(the_inline_limit_is_found_by_trying) {
    struct end end = open_end((struct shape){0});
    struct ibv_qp_init_attr init = {.send_cq = end.cq, .recv_cq = end.cq, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp;
    for (init.cap.max_inline_data = 1 << 16; !(qp = ibv_create_qp(end.pd, &init));)
        init.cap.max_inline_data /= 2;
    EQUAL(init.cap.max_inline_data, 1024);
    EQUAL(ibv_destroy_qp(qp), 0);
    close_end(&end);
}

CASE(an_object_in_use_is_not_destroyed) {
    struct end end = open_end((struct shape){.shared_receive = true});
    EQUAL(ibv_dealloc_pd(end.pd), EBUSY);
    EQUAL(ibv_destroy_cq(end.cq), EBUSY);
    EQUAL(ibv_destroy_srq(end.srq), EBUSY);
    EQUAL(ibv_destroy_comp_channel(end.channel), EBUSY);
    close_end(&end);
}

CASE(what_is_left_out_says_so) {
    struct end end = open_end((struct shape){.type = IBV_QPT_UD});
    struct ibv_qp_init_attr raw = {.send_cq = end.cq, .recv_cq = end.cq, .qp_type = IBV_QPT_RAW_PACKET};
    REFUSED(ibv_create_qp(end.pd, &raw), EOPNOTSUPP);
    struct ibv_srq_init_attr_ex tags = {.comp_mask = IBV_SRQ_INIT_ATTR_TYPE, .srq_type = IBV_SRQT_TM};
    REFUSED(ibv_create_srq_ex(end.context, &tags), EOPNOTSUPP);
    REFUSED(ibv_create_flow(end.qp, &(struct ibv_flow_attr){0}), EOPNOTSUPP);
    REFUSED(ibv_reg_dmabuf_mr(end.pd, 0, 8, 0, 0, 0), EOPNOTSUPP);
    REFUSED(ibv_import_pd(end.context, end.pd->handle), EOPNOTSUPP);
    EQUAL(ibv_modify_qp(end.qp, &(struct ibv_qp_attr){0}, IBV_QP_RATE_LIMIT), EOPNOTSUPP);
    close_end(&end);
}

enum { THREADS = 4, ADDS = 200 };

/* Each thread posts to the one QP, and takes whichever completion comes. */
static void *add_many(void *shared) {
    struct end *end = shared;
    for (int i = 0; i < ADDS; i++) {
        struct ibv_sge sge = piece(end, 0, 8);
        struct ibv_send_wr wr = request(end, IBV_WR_ATOMIC_FETCH_AND_ADD, &sge, 0);
        wr.wr.atomic.compare_add = 3;
        post(end, wr);
        struct ibv_mr *mr = ibv_reg_mr(end->pd, end->buffer, 64, ALL_ACCESS);
        CHECK(mr && !ibv_dereg_mr(mr));
        complete(end, IBV_WC_SUCCESS);
    }
    return NULL;
}

CASE(threads_share_a_qp) {
    struct end a, b;
    open_pair(&a, &b, (struct shape){0});
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        EQUAL(pthread_create(&threads[i], NULL, add_many, &a), 0);
    for (int i = 0; i < THREADS; i++)
        EQUAL(pthread_join(threads[i], NULL), 0);
    EQUAL(*(uint64_t *)b.buffer, 3 * THREADS * ADDS);
    close_end(&a);
    close_end(&b);
}

CASE(a_forked_child_opens_its_own_device) {
    struct end a, b;
    open_pair(&a, &b, (struct shape){0});
    pid_t child = fork();
    if (!child) {
        /* Closing what it inherited, as a runtime's finalisers do, must not touch the parent. */
        close_end(&a);
        close_end(&b);
        open_pair(&a, &b, (struct shape){0});
    } else {
        int status;
        EQUAL(waitpid(child, &status, 0), child);
        EQUAL(status, 0);
    }
    ping(&a, &b);
    complete(&b, IBV_WC_SUCCESS);
    close_end(&a);
    close_end(&b);
}

static void announce_port(struct ibv_context *context) {
    struct ibv_port_attr port;
    EQUAL(ibv_query_port(context, 1, &port), 0);
    printf("%s\n", ibv_port_state_str(port.state));
    fflush(stdout);
}

/* The test takes the link down and up. */
CASE(the_port_follows_the_link) {
    struct ibv_context *context = open_context();
    announce_port(context);
    EQUAL(await_event(context, IBV_EVENT_PORT_ERR).element.port_num, 1);
    announce_port(context);
    EQUAL(await_event(context, IBV_EVENT_PORT_ACTIVE).element.port_num, 1);
    announce_port(context);
    EQUAL(ibv_close_device(context), 0);
}

/* The test reads what these print. */
CASE(a_transition_lacks_an_attribute) {
    struct end end = open_end((struct shape){0});
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1};
    for (int i = 0; i < 3; i++)
        EQUAL(ibv_modify_qp(end.qp, &attr, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX), EINVAL);
    close_end(&end);
}

CASE(a_write_passes_its_bound) {
    struct end a, b;
    open_pair(&a, &b, (struct shape){0});
    struct ibv_sge sge = piece(&a, 0, 8);
    post(&a, request(&a, IBV_WR_RDMA_WRITE, &sge, BUFFER - 7));
    complete(&a, IBV_WC_REM_ACCESS_ERR);
    close_end(&a);
    close_end(&b);
}

CASE(the_kernel_is_not_asked_about_the_device) {
    struct ibv_context *context = open_context();
    EQUAL(ibv_get_device_index(context->device), -1);
    EQUAL(ibv_close_device(context), 0);
}

/* What Linux's uverbs and libibverbs refuse, round up or clean up, whatever the card. Soft-RoCE passes the same cases. */
#include "harness.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

static int move_to(struct ibv_qp *qp, enum ibv_qp_state state) {
    return ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
}

static void drain_with_an_event(struct ibv_qp *qp) {
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
    EQUAL(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY), 0);
}

static void make_impatient(struct end *end) {
    EQUAL(move_to(end->qp, IBV_QPS_SQD), 0);
    EQUAL(ibv_modify_qp(end->qp, &(struct ibv_qp_attr){.timeout = 10, .retry_cnt = 1}, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT), 0);
    EQUAL(move_to(end->qp, IBV_QPS_RTS), 0);
}

static void write_byte(struct end *end) {
    end->buffer[0] = 1;
    struct ibv_sge sge = piece(end, 0, 1);
    post(end, request(end, IBV_WR_RDMA_WRITE, &sge, 0));
}

/* Soft-RoCE maps its queues from the context's file, and a mapping holds that open. A card's queues are in ordinary memory. */
static size_t find_queue_mappings(char *ranges[][2], size_t room) {
    FILE *maps = fopen("/proc/self/maps", "r");
    size_t count = 0;
    for (char line[512]; count < room && fgets(line, sizeof line, maps);)
        count += strstr(line, "/dev/infiniband/") && sscanf(line, "%p-%p", (void **)ranges[count], (void **)ranges[count] + 1) == 2;
    fclose(maps);
    return count;
}

static void is_silent_once_closed(enum ibv_qp_type type) {
    struct end b = open_end((struct shape){.type = type});
    char *queues[8][2];
    size_t mapped = find_queue_mappings(queues, COUNT(queues));
    struct end a = open_end((struct shape){.type = type});
    connect_to(&a, address_of(&b)), connect_to(&b, address_of(&a));
    make_impatient(&a);
    EQUAL(ibv_close_device(b.context), 0);
    while (mapped--)
        EQUAL(munmap(queues[mapped][0], queues[mapped][1] - queues[mapped][0]), 0);
    write_byte(&a);
    complete(&a, IBV_WC_RETRY_EXC_ERR);
    EQUAL(b.buffer[0], 0);
}

/* ib_uverbs_close destroys every object of the context. */
CASE(a_closed_context_answers_no_peer) { is_silent_once_closed(IBV_QPT_RC); }

static void *destroy(void *qp) { return (void *)(intptr_t)ibv_destroy_qp(qp); }

/* ibv_cmd_destroy_qp asks the kernel first, and waits afterwards. */
CASE(a_qp_is_gone_while_its_destruction_waits_for_an_acknowledgment) {
    struct end a, b;
    open_pair(&a, &b, (struct shape){0});
    make_impatient(&a);
    drain_with_an_event(b.qp);
    struct ibv_qp_attr attr;
    struct ibv_async_event event;
    EQUAL(ibv_get_async_event(b.context, &event), 0);
    pthread_t destroyer;
    EQUAL(pthread_create(&destroyer, NULL, destroy, b.qp), 0);
    /* The event keeps the handle alive. */
    for (int tries = 0; !ibv_query_qp(b.qp, &attr, 0, &(struct ibv_qp_init_attr){0}) && attr.qp_state == IBV_QPS_SQD; tries++)
        CHECK(tries < 30000), usleep(1000);
    write_byte(&a);
    complete(&a, IBV_WC_RETRY_EXC_ERR);
    EQUAL(pthread_tryjoin_np(destroyer, NULL), EBUSY);
    ibv_ack_async_event(&event);
    void *outcome;
    CHECK(!pthread_join(destroyer, &outcome) && !outcome && !b.buffer[0]);
}

/* libibverbs keeps these totals in the objects, and compares them with the kernel's only when it destroys one. */
CASE(acknowledgments_are_totals_that_a_program_can_read) {
    struct end a, b;
    open_pair(&a, &b, (struct shape){.shared_receive = true});
    ibv_ack_cq_events(a.cq, 1);
    EQUAL(ibv_req_notify_cq(a.cq, 0), 0);
    write_byte(&a);
    EQUAL(ibv_get_cq_event(a.channel, &(struct ibv_cq *){0}, &(void *){0}), 0);
    drain_with_an_event(a.qp);
    await_event(a.context, IBV_EVENT_SQ_DRAINED);
    CHECK(a.cq->comp_events_completed == 1 && a.cq->async_events_completed == 0 && a.qp->events_completed == 1);
    struct ibv_cq *second = ibv_create_cq(a.context, 1, NULL, a.channel, 0);
    EQUAL(a.channel->refcnt, 2);
    CHECK(!ibv_destroy_cq(second) && a.channel->refcnt == 1);
    close_end(&a);
}

/* ib_uverbs_release_uevent and ib_uverbs_release_ucq. */
CASE(unread_events_go_with_their_object) {
    struct end a, b;
    open_pair(&a, &b, (struct shape){.shared_receive = true});
    EQUAL(ibv_req_notify_cq(a.cq, 0), 0);
    write_byte(&a);
    CHECK(readable(a.channel->fd, 30000));
    drain_with_an_event(a.qp);
    CHECK(readable(a.context->async_fd, 30000));
    CHECK(!ibv_destroy_qp(a.qp) && !readable(a.context->async_fd, 0));
    CHECK(!ibv_destroy_cq(a.cq) && !readable(a.channel->fd, 0));
    CHECK(fcntl(a.channel->fd, F_GETFD) == FD_CLOEXEC && fcntl(a.context->async_fd, F_GETFD) == FD_CLOEXEC);
}

/* qp_state_table in verbs.c. */
CASE(the_current_and_the_migration_state_go_only_with_rts) {
    struct end a = open_end((struct shape){0}), b = open_end((struct shape){.type = IBV_QPT_UD});
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .cur_qp_state = IBV_QPS_RESET, .port_num = 1};
    int to_init = IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS;
    EQUAL(ibv_modify_qp(a.qp, &attr, to_init | IBV_QP_CUR_STATE), EINVAL);
    EQUAL(ibv_modify_qp(a.qp, &attr, to_init | IBV_QP_PATH_MIG_STATE), EINVAL);
    connect_to(&a, address_of(&a));
    connect_to(&b, address_of(&b));
    attr.qp_state = attr.cur_qp_state = IBV_QPS_RTS;
    EQUAL(ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_CUR_STATE | IBV_QP_PATH_MIG_STATE), 0);
    EQUAL(ibv_modify_qp(b.qp, &attr, IBV_QP_CUR_STATE), 0);
    EQUAL(ibv_modify_qp(b.qp, &attr, IBV_QP_PATH_MIG_STATE), EINVAL);
    attr.qp_state = IBV_QPS_ERR;
    EQUAL(ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_CUR_STATE), EINVAL);
}

/* rdma_get_gid_attr in cache.c. */
CASE(an_empty_gid_is_told_from_one_past_the_table) {
    struct end end = open_end((struct shape){0});
    struct ibv_port_attr port;
    EQUAL(ibv_query_port(end.context, 1, &port), 0);
    struct ibv_ah_attr vector = {.is_global = 1, .port_num = 1, .grh = {.dgid = address_of(&end).gid}};
    vector.grh.sgid_index = port.gid_tbl_len - 1;
    REFUSED(ibv_create_ah(end.pd, &vector), ENODATA);
    vector.grh.sgid_index++;
    REFUSED(ibv_create_ah(end.pd, &vector), EINVAL);
}

static struct ibv_wc receive_a_datagram(struct end *b) {
    struct end a;
    open_pair(&a, b, (struct shape){.type = IBV_QPT_UD});
    struct ibv_sge sge = piece(&a, 0, 8);
    post_receive(b, 0, GRH + 8);
    post(&a, request(&a, IBV_WR_SEND, &sge, 0));
    return complete(b, IBV_WC_SUCCESS);
}

CASE(a_reply_needs_the_port_that_the_datagram_came_to) {
    struct end b;
    struct ibv_wc wc = receive_a_datagram(&b);
    struct ibv_ah_attr vector;
    EQUAL(ibv_init_ah_from_wc(b.context, 1, &wc, (struct ibv_grh *)b.buffer, &vector), 0);
    EQUAL(ibv_init_ah_from_wc(b.context, 2, &wc, (struct ibv_grh *)b.buffer, &vector), -1);
    CHECK(!ibv_create_ah_from_wc(b.pd, &wc, (struct ibv_grh *)b.buffer, 0));
}

/* ibv_init_ah_from_wc in libibverbs' verbs.c. */
CASE(a_reply_takes_its_fields_from_the_completion_and_the_header) {
    struct end b;
    struct ibv_wc wc = receive_a_datagram(&b);
    struct ibv_grh *grh = (struct ibv_grh *)b.buffer;
    struct ibv_ah_attr vector;
    enum { IPV4_TTL = 28 };
    *(b.buffer[0] >> 4 == 6 ? &grh->hop_limit : &b.buffer[IPV4_TTL]) = 9;
    wc.sl = 5, wc.slid = 6, wc.dlid_path_bits = 7;
    EQUAL(ibv_init_ah_from_wc(b.context, 1, &wc, grh, &vector), 0);
    CHECK(vector.is_global && vector.grh.hop_limit == 9 && vector.sl == 5 && vector.dlid == 6 && vector.src_path_bits == 7);

    memset(grh, 0, GRH);
    CHECK(ibv_init_ah_from_wc(b.context, 1, &wc, grh, &vector) == -1 && errno == EPROTONOSUPPORT);
    b.buffer[0] = 6 << 4;
    REFUSED(ibv_create_ah_from_wc(b.pd, &wc, grh, 1), EPROTONOSUPPORT);
    wc.wc_flags = 0;
    CHECK(!ibv_init_ah_from_wc(b.context, 1, &wc, grh, &vector) && !vector.is_global && vector.sl == 5);
    REFUSED(ibv_create_ah_from_wc(b.pd, &wc, grh, 1), EINVAL);
}

/* Programs poll and clean up between a failure and their perror. */
CASE(a_call_that_succeeds_leaves_errno_alone) {
    struct end a, b;
    open_pair(&a, &b, (struct shape){0});
    errno = EDOM;
    EQUAL(ibv_poll_cq(a.cq, 1, &(struct ibv_wc){0}), 0);
    EQUAL(errno, EDOM);
    EQUAL(ibv_req_notify_cq(a.cq, 0), 0);
    write_byte(&a);
    EQUAL(ibv_get_cq_event(a.channel, &(struct ibv_cq *){0}, &(void *){0}), 0);
    ibv_ack_cq_events(a.cq, 1);
    complete(&a, IBV_WC_SUCCESS);
    EQUAL(errno, EDOM);
    close_end(&a), close_end(&b);
    EQUAL(errno, EDOM);
}

CASE(a_query_gives_back_the_vector_and_updates_the_state_only_if_asked) {
    struct end end = open_end((struct shape){0});
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_256, .dest_qp_num = end.qp->qp_num};
    attr.ah_attr = (struct ibv_ah_attr){{address_of(&end).gid, .sgid_index = end.gid_index, .hop_limit = 1, .traffic_class = 96}, .sl = 3, .static_rate = IBV_RATE_10_GBPS, .is_global = 1, .port_num = 1};
    EQUAL(ibv_modify_qp(end.qp, &attr, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS), 0);
    attr.qp_state = IBV_QPS_RTR;
    int path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    EQUAL(ibv_modify_qp(end.qp, &attr, IBV_QP_STATE | path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER), 0);
    struct ibv_qp_attr found;
    struct ibv_qp_init_attr init;
    EQUAL(ibv_query_qp(end.qp, &found, IBV_QP_AV, &init), 0);
    /* ib_resolve_unicast_gid_dmac puts the route's hop limit in place of the program's. */
    CHECK(found.ah_attr.grh.traffic_class == 96 && found.ah_attr.grh.hop_limit == 64);
    /* mlx5's to_rdma_ah_attr reads these from the card. rxe_av_to_attr has neither, and always sets is_global. */
    CHECK(found.ah_attr.sl == CHOICE(3, 0) && found.ah_attr.static_rate == CHOICE(IBV_RATE_10_GBPS, 0));
    CHECK(!move_to(end.qp, IBV_QPS_RESET) && !ibv_query_qp(end.qp, &found, IBV_QP_AV, &init));
    EQUAL(found.ah_attr.is_global, CHOICE(0, 1));

    connect_to(&end, address_of(&end));
    end.mr->lkey ^= 1;
    write_byte(&end);
    /* rxe_requester gives the first only for a fault in copying. */
    complete(&end, CHOICE(IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR));
    CHECK(!ibv_query_qp(end.qp, &found, IBV_QP_CAP, &init) && end.qp->state == IBV_QPS_RTS);
    CHECK(!ibv_query_qp(end.qp, &found, IBV_QP_STATE, &init) && end.qp->state == IBV_QPS_ERR);
}

/* ib_uverbs_detach_mcast. */
CASE(a_group_is_known_by_its_gid_and_its_lid) {
    struct end end = open_end((struct shape){.type = IBV_QPT_UD});
    union ibv_gid group = {.raw = {[10] = 0xff, 0xff, 239, 1, 1, 1}};
    CHECK(!ibv_attach_mcast(end.qp, &group, 0xc001) && !ibv_attach_mcast(end.qp, &group, 0xc001));
    EQUAL(ibv_detach_mcast(end.qp, &group, 0), EINVAL);
    EQUAL(ibv_destroy_qp(end.qp), EBUSY);
    EQUAL(ibv_detach_mcast(end.qp, &group, 0xc001), 0);
    EQUAL(ibv_detach_mcast(end.qp, &group, 0xc001), EINVAL);
    EQUAL(ibv_destroy_qp(end.qp), 0);
}

/* mlx5 and rxe both round up for an SRQ, only mlx5_calc_rcv_wqe for a QP's receives, and neither for its sends. */
CASE(only_receive_requests_may_have_room_for_an_entry_unasked) {
    struct end end = open_end((struct shape){0});
    struct ibv_qp_init_attr init = {.send_cq = end.cq, .recv_cq = end.cq, .cap = {1, 1}, .qp_type = IBV_QPT_RC};
    CHECK(end.qp = ibv_create_qp(end.pd, &init));
    CHECK(init.cap.max_send_sge == 0 && init.cap.max_recv_sge == CHOICE(1, 0));
    struct ibv_srq_init_attr shared = {.attr = {.max_wr = 1}};
    CHECK(end.srq = ibv_create_srq(end.pd, &shared));
    EQUAL(shared.attr.max_sge, 1);
    post_receive(&end, 0, 8);
    connect_to(&end, address_of(&end));
    struct ibv_sge sge = piece(&end, 0, 1);
    struct ibv_send_wr wr = request(&end, IBV_WR_RDMA_WRITE, &sge, 0), *bad;
    CHECK(ibv_post_send(end.qp, &wr, &bad));
}

/* Only mlx5 and efa have query_qp_data_in_order. For other providers, dummy_ops.c answers 0. */
CASE(the_order_of_data_can_be_asked_as_capabilities) {
    enum { RETURN_CAPS = 1, WHOLE_MESSAGE_AND_128_BYTES = 3 };
    struct end end = open_end((struct shape){0});
    EQUAL(ibv_query_qp_data_in_order(end.qp, IBV_WR_RDMA_WRITE, 0), CHOICE(1, 0));
    EQUAL(ibv_query_qp_data_in_order(end.qp, IBV_WR_RDMA_WRITE, RETURN_CAPS), CHOICE(WHOLE_MESSAGE_AND_128_BYTES, 0));
    EQUAL(ibv_query_qp_data_in_order(end.qp, IBV_WR_RDMA_WRITE, 1 << 8), 0);
}

static struct ibv_qp_attr queried(struct ibv_qp *qp) {
    struct ibv_qp_attr attr;
    EQUAL(ibv_query_qp(qp, &attr, IBV_QP_SQ_PSN | IBV_QP_RQ_PSN, &(struct ibv_qp_init_attr){0}), 0);
    return attr;
}

/* rxe_qp_to_attr, and mlx5's next_send_psn and next_rcv_psn. */
CASE(a_query_gives_the_psns_that_come_next) {
    enum { FIRST = 0xfffff0, PACKETS = 20, NEXT = (FIRST + PACKETS) & 0xffffff };
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= IBV_QPT_UC; type++) {
        struct end a, b;
        open_pair(&a, &b, (struct shape){.type = type});
        CHECK(queried(a.qp).sq_psn == FIRST && queried(b.qp).rq_psn == FIRST);
        struct ibv_sge sge = piece(&a, 0, PACKETS * a.mtu);
        post_receive(&b, 0, sge.length);
        post(&a, request(&a, IBV_WR_SEND, &sge, 0));
        complete(&a, IBV_WC_SUCCESS), complete(&b, IBV_WC_SUCCESS);
        CHECK(queried(a.qp).sq_psn == NEXT && queried(a.qp).rq_psn == FIRST);
        CHECK(queried(b.qp).rq_psn == NEXT && queried(b.qp).sq_psn == FIRST);
        CHECK(!move_to(a.qp, IBV_QPS_ERR) && !move_to(b.qp, IBV_QPS_ERR));
        CHECK(queried(a.qp).sq_psn == NEXT && queried(b.qp).rq_psn == NEXT);
    }
}

static int take_events(struct ibv_context *context) {
    int count = 0;
    for (; readable(context->async_fd, 0); count++)
        await_event(context, IBV_EVENT_SQ_DRAINED);
    return count;
}

static void drain_again_and_again(struct end *end, int times) {
    while (times--) {
        drain_with_an_event(end->qp);
        for (int tries = 0; queried(end->qp).sq_draining; tries++)
            CHECK(tries < 30000), usleep(1000);
        EQUAL(move_to(end->qp, IBV_QPS_RTS), 0);
    }
}

/* ib_uverbs_async_handler. */
CASE(an_event_that_happens_again_is_queued_again) {
    struct end a, b;
    open_pair(&a, &b, (struct shape){0});
    drain_again_and_again(&a, 3);
    EQUAL(take_events(a.context), 3);
}

/* rxe_register_device and mlx5 ask for a vector for each processor. */
CASE(every_completion_vector_can_be_used) {
    struct ibv_context *context = open_context();
    EQUAL(context->num_comp_vectors, sysconf(_SC_NPROCESSORS_ONLN));
    CHECK(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors - 1));
    REFUSED(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors), EINVAL);
    REFUSED(ibv_create_cq(context, 1, NULL, NULL, -1), EINVAL);
}

/* The cases from here on need what Soft-RoCE 6.1 or rdma-core 44 lacks, and rest on the source alone. */

CASE(a_closed_contexts_xrc_target_answers_no_peer) { is_silent_once_closed(IBV_QPT_XRC_SEND); }

/* The kernel knows a channel by its descriptor, and an XRC domain by a handle of its context. */
CASE(a_channel_and_an_xrc_domain_serve_only_their_context) {
    struct end a = open_end((struct shape){0}), b = open_end((struct shape){.type = IBV_QPT_XRC_SEND});
    REFUSED(ibv_create_cq(a.context, 1, NULL, b.channel, 0), EBADF);
    REFUSED(create_xrc_srq(a.pd, b.xrcd, a.cq), EINVAL);
    struct ibv_qp_init_attr_ex qp = {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = b.xrcd};
    REFUSED(ibv_create_qp_ex(a.context, &qp), EINVAL);
}

/* ibv_rereg_mr in libibverbs, and ib_uverbs_rereg_mr for no flags. */
CASE(a_reregistration_is_checked_before_it_changes_anything) {
    struct end end = open_end((struct shape){0});
    struct {
        int changes;
        void *address;
        size_t length;
        int access;
    } wrong[] = {
        {0, NULL, 0, 0},
        {IBV_REREG_MR_CHANGE_TRANSLATION, end.buffer, 0, 0},
        {IBV_REREG_MR_CHANGE_TRANSLATION, NULL, 8, 0},
        {IBV_REREG_MR_CHANGE_TRANSLATION, end.buffer, 8, IBV_ACCESS_LOCAL_WRITE},
    };
    for (size_t i = 0; i < COUNT(wrong); i++) {
        CHECK(ibv_rereg_mr(end.mr, wrong[i].changes, NULL, wrong[i].address, wrong[i].length, wrong[i].access));
        CHECK(errno == EINVAL && end.mr->length == BUFFER);
    }
    EQUAL(ibv_rereg_mr(end.mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, end.buffer, 8, 0), 0);
}

/* enum_strs.c. */
CASE(the_newest_event_has_a_name) {
    enum { DEVICE_SPEED_CHANGE = 20 }; /* It came after rdma-core 44. */
    EQUAL(strcmp(ibv_event_type_str((int)DEVICE_SPEED_CHANGE), "Device link speed change"), 0);
    EQUAL(strcmp(ibv_event_type_str(DEVICE_SPEED_CHANGE + 1), "unknown"), 0);
}

/* What means nothing is EINVAL. What a later release might give a meaning to is EOPNOTSUPP. These are the
 * answers of libibverbs' cmd.c, of ib_uverbs_ex_modify_cq and of mlx5's provider. */
CASE(nonsense_is_told_from_what_is_not_supported) {
    struct end end = open_end((struct shape){.type = IBV_QPT_XRC_SEND});
    connect_to(&end, address_of(&end));
    REFUSED(ibv_create_qp(end.pd, &(struct ibv_qp_init_attr){.send_cq = end.cq, .recv_cq = end.cq}), EINVAL);
    struct ibv_srq_init_attr_ex srq = {NULL, {1, 1}, IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD, 9, end.pd};
    REFUSED(ibv_create_srq_ex(end.context, &srq), EINVAL);
    struct ibv_cq_init_attr_ex cq = {.cqe = 1, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD, .parent_domain = end.pd};
    REFUSED(ibv_create_cq_ex(end.context, &cq), EINVAL);
    EQUAL(ibv_modify_cq(end.cq, &(struct ibv_modify_cq_attr){0}), EINVAL);
    EQUAL(ibv_modify_cq(end.cq, &(struct ibv_modify_cq_attr){1 << 1}), EINVAL);
    EQUAL(ibv_modify_qp(end.qp, &(struct ibv_qp_attr){0}, IBV_QP_CAP), EINVAL);
    EQUAL(ibv_modify_qp(end.qp, &(struct ibv_qp_attr){0}, IBV_QP_ALT_PATH), EINVAL);
    EQUAL(ibv_post_send(end.qp, &(struct ibv_send_wr){.opcode = 99}, &(struct ibv_send_wr *){0}), EINVAL);
    REFUSED(ibv_open_xrcd(end.context, &(struct ibv_xrcd_init_attr){1 << 8}), EOPNOTSUPP);
    REFUSED(ibv_open_qp(end.context, &(struct ibv_qp_open_attr){1 << 8}), EOPNOTSUPP);
    CHECK(ibv_query_pkey(end.context, 1, 1, &(uint16_t){0}) == -1 && errno == ENOENT);
    CHECK(ibv_get_pkey_index(end.context, 2, 0xffff) == -1 && errno == ENOENT);
}

/* rxe_qp_chk_attr. Soft-RoCE cannot be held there: it takes a request that has drawn an RNR NAK as not started. */
CASE(a_send_queue_must_drain_before_it_resumes) {
    struct end a, b;
    open_pair(&a, &b, (struct shape){0});
    struct ibv_sge sge = piece(&a, 0, 1);
    post(&a, request(&a, IBV_WR_SEND, &sge, 0));
    EQUAL(move_to(a.qp, IBV_QPS_SQD), 0);
    EQUAL(move_to(a.qp, IBV_QPS_RTS), EINVAL);
    post_receive(&b, 0, 1);
    complete(&a, IBV_WC_SUCCESS);
    EQUAL(move_to(a.qp, IBV_QPS_RTS), 0);
}

/* ibv_alloc_dm(3): max_dm_size is the total. */
CASE(device_memory_runs_out) {
    struct ibv_context *context = open_context();
    struct ibv_device_attr_ex device;
    EQUAL(ibv_query_device_ex(context, NULL, &device), 0);
    struct ibv_alloc_dm_attr half = {.length = device.max_dm_size / 2};
    struct ibv_dm *dm = ibv_alloc_dm(context, &half);
    CHECK(dm && ibv_alloc_dm(context, &half));
    REFUSED(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){.length = 4}), ENOMEM);
    CHECK(!ibv_free_dm(dm) && ibv_alloc_dm(context, &half));
}

/* Linux would queue them all. */
CASE(events_that_nobody_reads_do_not_pile_up) {
    struct end a, b;
    open_pair(&a, &b, (struct shape){0});
    drain_again_and_again(&a, 3000);
    int count = take_events(a.context);
    CHECK(count > 0 && count <= 1024);
}

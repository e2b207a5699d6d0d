/* What Linux's uverbs and libibverbs refuse, round up or clean up, whatever the card. */
#include "harness.h"

/* ib_uverbs_close destroys every object of the context. */
CASE(a_closed_context_answers_no_peer) {
    struct end a, b;
    open_pair(&a, &b, (struct shape){0});
    struct ibv_qp_attr impatient = {.qp_state = IBV_QPS_SQD, .timeout = 10, .retry_cnt = 1};
    EQUAL(ibv_modify_qp(a.qp, &impatient, IBV_QP_STATE), 0);
    EQUAL(ibv_modify_qp(a.qp, &impatient, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT), 0);
    EQUAL(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE), 0);
    EQUAL(ibv_close_device(b.context), 0);
    a.buffer[0] = 1;
    struct ibv_sge sge = piece(&a, 0, 1);
    post(&a, request(&a, IBV_WR_RDMA_WRITE, &sge, 0));
    complete(&a, IBV_WC_RETRY_EXC_ERR);
    EQUAL(b.buffer[0], 0);
}

/* A handle is looked up in its own context alone. */
CASE(objects_of_two_contexts_do_not_mix) {
    struct end a = open_end((struct shape){0}), b = open_end((struct shape){.shared_receive = true});
    struct ibv_qp_init_attr mixed[] = {
        {.send_cq = b.cq, .recv_cq = a.cq, .qp_type = IBV_QPT_RC},
        {.send_cq = a.cq, .recv_cq = b.cq, .qp_type = IBV_QPT_RC},
        {.send_cq = a.cq, .recv_cq = a.cq, .srq = b.srq, .qp_type = IBV_QPT_RC},
    };
    for (size_t i = 0; i < COUNT(mixed); i++)
        REFUSED(ibv_create_qp(a.pd, &mixed[i]), EINVAL);
    CHECK(ibv_rereg_mr(a.mr, IBV_REREG_MR_CHANGE_PD, b.pd, NULL, 0, 0) && a.mr->pd == a.pd);
}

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

CASE(a_reply_needs_the_port_that_the_datagram_came_to) {
    struct end a, b;
    open_pair(&a, &b, (struct shape){.type = IBV_QPT_UD});
    struct ibv_sge sge = piece(&a, 0, 8);
    post_receive(&b, 0, GRH + 8);
    post(&a, request(&a, IBV_WR_SEND, &sge, 0));
    struct ibv_wc wc = complete(&b, IBV_WC_SUCCESS);
    struct ibv_ah_attr vector;
    EQUAL(ibv_init_ah_from_wc(b.context, 1, &wc, (struct ibv_grh *)b.buffer, &vector), 0);
    EQUAL(ibv_init_ah_from_wc(b.context, 2, &wc, (struct ibv_grh *)b.buffer, &vector), -1);
    CHECK(!ibv_create_ah_from_wc(b.pd, &wc, (struct ibv_grh *)b.buffer, 0));
}

CASE(a_queue_has_room_for_one_entry_in_each_request) {
    struct end end = open_end((struct shape){0});
    struct ibv_qp_init_attr init = {.send_cq = end.cq, .recv_cq = end.cq, .cap = {1, 1}, .qp_type = IBV_QPT_RC};
    CHECK(ibv_create_qp(end.pd, &init) && init.cap.max_send_sge == 1 && init.cap.max_recv_sge == 1);
    struct ibv_srq_init_attr shared = {.attr = {.max_wr = 1}};
    CHECK((end.srq = ibv_create_srq(end.pd, &shared)) && shared.attr.max_sge == 1);
    post_receive(&end, 0, 8);
}

CASE(the_order_of_data_can_be_asked_as_capabilities) {
    enum { RETURN_CAPS = 1, WHOLE_MESSAGE_AND_128_BYTES = 3 };
    struct end end = open_end((struct shape){0});
    EQUAL(ibv_query_qp_data_in_order(end.qp, IBV_WR_RDMA_WRITE, 0), 1);
    EQUAL(ibv_query_qp_data_in_order(end.qp, IBV_WR_RDMA_WRITE, RETURN_CAPS), WHOLE_MESSAGE_AND_128_BYTES);
    EQUAL(ibv_query_qp_data_in_order(end.qp, IBV_WR_RDMA_WRITE, 1 << 8), 0);
}

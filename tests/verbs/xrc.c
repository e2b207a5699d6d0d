/* XRC's domains, shared receive queues and targets. */
#include "harness.h"

#include <fcntl.h>

static const struct shape XRC = {.type = IBV_QPT_XRC_SEND};

static struct ibv_xrcd *open_domain(struct ibv_context *context, int fd, int flags) {
    return ibv_open_xrcd(context, &(struct ibv_xrcd_init_attr){IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags});
}

static struct ibv_qp *open_target(struct ibv_context *context, struct ibv_xrcd *xrcd, uint32_t qpn) {
    uint32_t mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    return ibv_open_qp(context, &(struct ibv_qp_open_attr){mask, qpn, xrcd, NULL, IBV_QPT_XRC_RECV});
}

static void move_word(struct end *end, enum ibv_wr_opcode opcode, enum ibv_wc_status status) {
    struct ibv_sge sge = piece(end, 0, 8);
    post(end, request(end, opcode, &sge, 0));
    complete(end, status);
}

CASE(a_file_names_an_xrc_domain_for_every_context) {
    struct end a = open_end(XRC), b = open_end(XRC);
    int fd = open("domain", O_RDONLY | O_CREAT, 0600), again = open("domain", O_RDONLY);
    REFUSED(open_domain(a.context, fd, 0), EAGAIN);
    struct ibv_xrcd *nameless = open_domain(a.context, -1, 0);
    CHECK(nameless && !ibv_close_xrcd(nameless));
    REFUSED(open_domain(a.context, 999, O_CREAT), EBADF);
    struct ibv_xrcd *made = open_domain(a.context, fd, O_CREAT | O_EXCL);
    close(fd);
    REFUSED(open_domain(b.context, again, O_CREAT | O_EXCL), EINVAL);
    struct ibv_xrcd *found = open_domain(b.context, again, 0);
    CHECK(made && found);

    struct ibv_qp_init_attr_ex init = {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = made};
    struct ibv_qp *target = ibv_create_qp_ex(a.context, &init);
    CHECK(target);
    uint32_t qpn = target->qp_num;
    REFUSED(open_target(b.context, b.xrcd, qpn), EINVAL);
    REFUSED(open_target(b.context, found, a.qp->qp_num), EINVAL);
    struct ibv_qp *opened = open_target(b.context, found, qpn);
    CHECK(opened && opened->qp_num == qpn);
    EQUAL(ibv_close_xrcd(found), EBUSY);
    CHECK(!ibv_destroy_qp(target) && !ibv_close_xrcd(made) && !ibv_destroy_qp(opened));
    REFUSED(open_target(b.context, found, qpn), EINVAL);
    EQUAL(ibv_close_xrcd(found), 0);
    REFUSED(open_domain(b.context, again, 0), EAGAIN);
    close_end(&a);
    close_end(&b);
}

CASE(a_target_lasts_while_any_handle_does_and_tells_each) {
    struct end a, b;
    open_pair(&a, &b, XRC);
    struct ibv_qp *handles[] = {open_target(b.context, b.xrcd, b.target->qp_num), open_target(b.context, b.xrcd, b.target->qp_num)};
    CHECK(handles[0] && handles[1] && !ibv_destroy_qp(b.target));
    b.target = handles[0];
    move_word(&a, IBV_WR_RDMA_WRITE, IBV_WC_SUCCESS);
    a.peer.srq_number ^= 1 << 16;
    move_word(&a, IBV_WR_RDMA_WRITE, IBV_WC_REM_INV_REQ_ERR);
    for (size_t i = 0; i < COUNT(handles); i++)
        CHECK(await_event(b.context, IBV_EVENT_QP_REQ_ERR).element.qp == handles[i]);
    EQUAL(ibv_destroy_qp(handles[1]), 0);
    close_end(&a);
    close_end(&b);
}

CASE(an_xrc_request_gets_the_queue_and_the_protection_domain_that_it_names) {
    struct end a, b;
    open_pair(&a, &b, XRC);
    struct end other = b;
    CHECK((other.pd = ibv_alloc_pd(b.context)) && (other.cq = ibv_create_cq(b.context, DEPTH, NULL, NULL, 0)));
    CHECK((other.buffer = calloc(1, BUFFER)) && (other.mr = ibv_reg_mr(other.pd, other.buffer, BUFFER, ALL_ACCESS)));
    CHECK(other.srq = create_xrc_srq(other.pd, b.xrcd, other.cq));
    post_receive(&b, 0, 8);
    post_receive(&other, 0, 8);
    struct address second = address_of(&other), usual = a.peer;
    EQUAL(ibv_get_srq_num(other.srq, &second.srq_number), 0);

    strcpy((char *)a.buffer, "second");
    a.peer = second;
    move_word(&a, IBV_WR_SEND, IBV_WC_SUCCESS);
    EQUAL(complete(&other, IBV_WC_SUCCESS).qp_num, b.target->qp_num);
    strcpy((char *)a.buffer, "usual");
    a.peer = usual;
    move_word(&a, IBV_WR_SEND, IBV_WC_SUCCESS);
    complete(&b, IBV_WC_SUCCESS);
    a.peer = second;
    move_word(&a, IBV_WR_RDMA_READ, IBV_WC_SUCCESS);
    CHECK(!strcmp((char *)a.buffer, "second") && !strcmp((char *)b.buffer, "usual"));

    a.peer.srq_number = usual.srq_number;
    move_word(&a, IBV_WR_RDMA_READ, IBV_WC_REM_ACCESS_ERR);
    EQUAL(ibv_close_xrcd(b.xrcd), EBUSY);
    CHECK(!ibv_destroy_srq(other.srq) && !ibv_destroy_cq(other.cq) && !ibv_dereg_mr(other.mr) && !ibv_dealloc_pd(other.pd));
    free(other.buffer);
    close_end(&a);
    close_end(&b);
}

CASE(a_queue_of_another_xrc_domain_is_out_of_reach) {
    struct end a, b;
    open_pair(&a, &b, XRC);
    post_receive(&a, 0, 8);
    a.peer.srq_number = b.peer.srq_number;
    move_word(&a, IBV_WR_SEND, IBV_WC_REM_INV_REQ_ERR);

    struct ibv_sge sge = piece(&b, 0, 8);
    struct ibv_send_wr send = request(&b, IBV_WR_SEND, &sge, 0), *bad_send;
    struct ibv_recv_wr receive = {0}, *bad_receive;
    EQUAL(ibv_post_send(a.target, &send, &bad_send), EINVAL);
    EQUAL(ibv_post_recv(b.qp, &receive, &bad_receive), EINVAL);
    struct ibv_qp_init_attr attached = {NULL, b.cq, b.cq, b.srq, .qp_type = IBV_QPT_RC};
    REFUSED(ibv_create_qp(b.pd, &attached), EINVAL);
    close_end(&a);
    close_end(&b);
}

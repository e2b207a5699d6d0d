/* A reply and the completion of its request make two events at once. Whichever a program takes first, and however it then
 * waits for the other, that one's channel becomes readable (ibv_get_cq_event(3)). A Send completes even if its receiver
 * takes the event and then makes no call. */
#include "case.h"
#include <poll.h>

enum { ROUNDS = 600, BETWEEN_POLLS = 40 };

static void offer(struct end *end) {
    struct ibv_sge sge = {(uintptr_t)end->buffer, SIZE, end->mr->lkey};
    struct ibv_recv_wr *bad, wr = {.sg_list = &sge, .num_sge = 1};
    MUST(ibv_post_recv(end->qp, &wr, &bad));
}

/* Takes an event and its one completion, and says whether that was a receive's. */
static bool take(struct ibv_comp_channel *channel, bool polls_first) {
    struct ibv_cq *cq;
    void *context;
    struct ibv_wc wc;
    if (polls_first && poll(&(struct pollfd){channel->fd, POLLIN}, 1, limit_ms(5000)) != 1) FAIL("a readable channel, got none");
    MUST(ibv_get_cq_event(channel, &cq, &context));
    ibv_ack_cq_events(cq, 1);
    MUST(ibv_req_notify_cq(cq, 0));
    if (ibv_poll_cq(cq, 1, &wc) != 1 || wc.status) FAIL("a completion for each event, got none");
    return wc.opcode == IBV_WC_RECV;
}

static void converse(struct peer peer) {
    for (int channels = 1; channels <= 2; channels++) {
        struct end end = make_end(open_first());
        struct ibv_pd *pd = end.qp->pd;
        struct ibv_comp_channel *sends = end.cq->channel, *receives = channels == 1 ? sends : ibv_create_comp_channel(pd->context);
        struct ibv_qp_init_attr shape = *RC_ON(end.cq);
        shape.recv_cq = NEED(ibv_create_cq(pd->context, 32, NULL, receives, 0));
        MUST(ibv_destroy_qp(end.qp));
        end.qp = NEED(ibv_create_qp(pd, &shape));
        meet(&end, peer);
        offer(&end), offer(&end);
        MUST(ibv_req_notify_cq(end.cq, 0) ?: ibv_req_notify_cq(shape.recv_cq, 0));
        go(peer), await(peer);
        if (!peer.pid) take(receives, false), offer(&end);
        for (int round = 0; round < ROUNDS; round++) {
            post(&end, IBV_WR_SEND);
            bool is_receive = take(sends, false);
            if (take(receives, round % BETWEEN_POLLS == 0) == is_receive) FAIL("a send and a receive, got two alike");
            offer(&end);
        }
        /* The last message is not answered, and its receiver makes no call until it has completed. */
        if (peer.pid) post(&end, IBV_WR_SEND), take(sends, true), go(peer);
        else await(peer);
    }
}

int main(void) {
    struct peer peer = start(converse);
    converse(peer);
    finish(peer);
}

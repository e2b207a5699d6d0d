/* What the C tests of librdmacm share. $ADDRESS is the server's. */
#pragma once
#include "../verbs/harness.h"

#include <errno.h>
#include <netdb.h>
#include <rdma/rdma_verbs.h>
#include <string.h>

/* The call returns -1 and sets errno. */
#define FAILS(call, number) (errno = 0, EQUAL(call, -1), EQUAL(errno, number))

enum { NO_LISTENER = 8, CONSUMER = 28, READS = 32 };

static inline struct rdma_addrinfo *lookup(const char *port, int flags, enum rdma_port_space space)
{
    struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = space}, *found;
    EQUAL(rdma_getaddrinfo(getenv("ADDRESS"), port, &hints, &found), 0);
    return found;
}

static inline struct ibv_qp_init_attr small_qp(enum ibv_qp_type type)
{
    return (struct ibv_qp_init_attr){.cap = {READS, 1, 1, 1}, .qp_type = type, .sq_sig_all = 1};
}

static inline struct ibv_qp_attr attributes_of(struct ibv_qp *qp)
{
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    int everything = IBV_QP_DEST_QPN * 2 - 1;
    EQUAL(ibv_query_qp(qp, &attr, everything, &init), 0);
    return attr;
}

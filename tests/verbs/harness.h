/* What the C tests of the verbs ABI share: one end of a connection, and checks that end the program. */
#pragma once
#define _GNU_SOURCE

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CHECK(claim) ((claim) ? (void)0 : fail(__FILE__, __LINE__, #claim, 0, 1))
#define EQUAL(found, wanted) equal(__FILE__, __LINE__, #found, (long long)(found), (long long)(wanted))
/* The call returns a null pointer and sets errno. */
#define REFUSED(call, number) (errno = 0, CHECK(!(call)), EQUAL(errno, number))
/* What providers choose for themselves: veroce's value, or with $SOFT_ROCE set, that of Soft-RoCE. */
#define CHOICE(veroce, soft_roce) (getenv("SOFT_ROCE") ? (soft_roce) : (veroce))
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Defines a case, which runs when its name is the program's first argument. */
#define CASE(name)                                                                     \
    static void name(void);                                                            \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
    static void name(void)

enum {
    BUFFER = 1 << 20,
    DEPTH = 64,
    GRH = 40,
    QKEY = 0x11111111,
    ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                 IBV_ACCESS_REMOTE_ATOMIC,
    /* These came after rdma-core 44. */
    ACCESS_FLUSH_GLOBAL = 1 << 8,
    ACCESS_FLUSH_PERSISTENT = 1 << 9,
};

struct address {
    union ibv_gid gid;
    uint64_t buffer;
    uint32_t qpn, rkey, target_qpn, srq_number;
};

struct end {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq_ex *cq_ex;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct ibv_qp *qp;
    /* With IBV_QPT_XRC_SEND, the QP that answers the peer's, and the domain of that and of `srq`. */
    struct ibv_qp *target;
    struct ibv_xrcd *xrcd;
    struct ibv_ah *ah;
    struct ibv_mr *mr;
    uint8_t *buffer;
    uint32_t mtu;
    int gid_index;
    struct address peer;
};

struct shape {
    enum ibv_qp_type type;
    bool shared_receive;
    int gid_index;
};

/* In a case for two processes, whether this one was started as "first". */
extern bool first;

void add_case(const char *name, void (*run)(void));
_Noreturn void fail(const char *file, int line, const char *what, long long found, long long wanted);
void equal(const char *file, int line, const char *what, long long found, long long wanted);

struct ibv_context *open_context(void);
struct ibv_srq *create_xrc_srq(struct ibv_pd *pd, struct ibv_xrcd *xrcd, struct ibv_cq *cq);
struct end open_end(struct shape shape);
void close_end(struct end *end);
struct address address_of(const struct end *end);
void connect_to(struct end *end, struct address peer);
/* Two connected ends in this process. */
void open_pair(struct end *a, struct end *b, struct shape shape);
/* An end connected to the other process's. */
struct end meet(struct shape shape);
/* Returns once the other process has called it too. */
void barrier(void);

struct ibv_sge piece(const struct end *end, size_t offset, uint32_t length);
/* A signalled request, aimed at `offset` in the peer's buffer. */
struct ibv_send_wr request(const struct end *end, enum ibv_wr_opcode opcode, struct ibv_sge *sge, size_t offset);
void post(struct end *end, struct ibv_send_wr wr);
void post_receive(struct end *end, size_t offset, uint32_t length);
/* Waits for a completion, which must have this status. */
struct ibv_wc complete(struct end *end, enum ibv_wc_status status);
bool readable(int fd, int timeout_ms);
/* Waits on the descriptor for an event of this type, and acknowledges it. */
struct ibv_async_event await_event(struct ibv_context *context, enum ibv_event_type type);

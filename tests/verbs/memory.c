/* Registration, and who may then reach the memory. */
#include "harness.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/resource.h>

/* Writes the sender's first eight bytes to an address and a key. */
static void write_to(struct end *end, uint64_t address, uint32_t rkey, enum ibv_wc_status status) {
    struct ibv_sge sge = piece(end, 0, 8);
    struct ibv_send_wr wr = request(end, IBV_WR_RDMA_WRITE, &sge, 0);
    wr.wr.rdma.remote_addr = address;
    wr.wr.rdma.rkey = rkey;
    memcpy(end->buffer, "8 bytes", 8);
    post(end, wr);
    complete(end, status);
}

CASE(a_gibibyte_needs_no_locked_memory) {
    size_t size = 1 << 30;
    EQUAL(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){64 << 10, 64 << 10}), 0);
    struct end a, b;
    open_pair(&a, &b, (struct shape){0});
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct ibv_mr *mr = ibv_reg_mr(b.pd, memory, size, ALL_ACCESS | IBV_ACCESS_RELAXED_ORDERING);
    CHECK(mr);
    write_to(&a, (uintptr_t)memory + size - 8, mr->rkey, IBV_WC_SUCCESS);
    CHECK(!strcmp(memory + size - 8, "8 bytes"));
    EQUAL(ibv_dereg_mr(mr), 0);
    EQUAL(munmap(memory, size), 0);
    close_end(&a);
    close_end(&b);
}

CASE(unmapped_memory_is_refused) {
    struct end end = open_end((struct shape){0});
    size_t page = sysconf(_SC_PAGESIZE);
    char *memory = mmap(NULL, 3 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(memory + page, page);
    REFUSED(ibv_reg_mr(end.pd, memory, 3 * page, ALL_ACCESS), EFAULT);
    REFUSED(ibv_reg_mr(end.pd, NULL, 8, 0), EFAULT);
    mprotect(memory, page, PROT_READ);
    REFUSED(ibv_reg_mr(end.pd, memory, page, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    close_end(&end);
}

CASE(a_region_answers_at_its_iova) {
    struct end a, b;
    open_pair(&a, &b, (struct shape){0});
    struct ibv_mr *moved = ibv_reg_mr_iova(b.pd, b.buffer, 4096, 0x700000000, ALL_ACCESS);
    struct ibv_mr *zero = ibv_reg_mr(b.pd, b.buffer + 4096, 4096, ALL_ACCESS | IBV_ACCESS_ZERO_BASED);
    CHECK(moved && zero);
    write_to(&a, 0x700000010, moved->rkey, IBV_WC_SUCCESS);
    write_to(&a, 0x20, zero->rkey, IBV_WC_SUCCESS);
    CHECK(!memcmp(b.buffer + 0x10, "8 bytes", 8) && !memcmp(b.buffer + 4096 + 0x20, "8 bytes", 8));
    write_to(&a, (uintptr_t)b.buffer, moved->rkey, IBV_WC_REM_ACCESS_ERR);
    CHECK(await_event(b.context, IBV_EVENT_QP_ACCESS_ERR).element.qp == b.qp);
    CHECK(!ibv_dereg_mr(moved) && !ibv_dereg_mr(zero));
    close_end(&a);
    close_end(&b);
}

/* Our headers may be older than these calls, so they are found by name and version. */
CASE(the_calls_of_later_releases_register_memory) {
    enum { HAS_IOVA = 1, HAS_ADDRESS = 2, HAS_FD = 4, HAS_BUFFER = 32 };
    struct registration {
        size_t length;
        int access;
        uint64_t comp_mask, iova;
        void *address;
        int fd;
        uint64_t fd_offset;
        void *dma_handle, *buffer;
    };
    void *(*alloc_buf)(struct ibv_pd *, size_t, void **) = dlvsym(RTLD_DEFAULT, "ibv_alloc_buf", "IBVERBS_1.17");
    void (*free_buf)(void *) = dlvsym(RTLD_DEFAULT, "ibv_free_buf", "IBVERBS_1.17");
    struct ibv_mr *(*reg_mr_ex)(struct ibv_pd *, struct registration *) =
        dlvsym(RTLD_DEFAULT, "ibv_reg_mr_ex", "IBVERBS_1.15");
    CHECK(alloc_buf && free_buf && reg_mr_ex);
    CHECK(dlvsym(RTLD_DEFAULT, "verbs_register_driver_59", "IBVERBS_PRIVATE_59"));

    struct end a, b;
    open_pair(&a, &b, (struct shape){0});
    struct registration wanted = {4096, ALL_ACCESS, HAS_IOVA | HAS_ADDRESS | HAS_BUFFER, 0x5000};
    char *memory = wanted.address = alloc_buf(b.pd, 4096, &wanted.buffer);
    struct ibv_mr *mr = reg_mr_ex(b.pd, &wanted);
    CHECK(mr);
    write_to(&a, 0x5010, mr->rkey, IBV_WC_SUCCESS);
    CHECK(!strcmp(memory + 0x10, "8 bytes"));
    REFUSED(reg_mr_ex(a.pd, &wanted), EINVAL);
    wanted.length++;
    REFUSED(reg_mr_ex(b.pd, &wanted), EINVAL);
    wanted.comp_mask = HAS_FD;
    REFUSED(reg_mr_ex(b.pd, &wanted), EOPNOTSUPP);
    EQUAL(ibv_dereg_mr(mr), 0);
    free_buf(wanted.buffer);
    close_end(&a);
    close_end(&b);
}

CASE(a_window_opens_only_its_range) {
    struct end a, b;
    open_pair(&a, &b, (struct shape){0});
    struct ibv_mw *window = ibv_alloc_mw(b.pd, IBV_MW_TYPE_1);
    CHECK(window);
    struct ibv_mw_bind bind = {7, IBV_SEND_SIGNALED, {b.mr, a.peer.buffer + 64, 16, IBV_ACCESS_REMOTE_WRITE}};
    EQUAL(ibv_bind_mw(b.qp, window, &bind), 0);
    EQUAL(complete(&b, IBV_WC_SUCCESS).opcode, IBV_WC_BIND_MW);
    EQUAL(ibv_dereg_mr(b.mr), EBUSY);
    write_to(&a, a.peer.buffer + 72, window->rkey, IBV_WC_SUCCESS);
    write_to(&a, a.peer.buffer + 73, window->rkey, IBV_WC_REM_ACCESS_ERR);
    CHECK(!memcmp(b.buffer + 72, "8 bytes\0", 9));
    EQUAL(ibv_dealloc_mw(window), 0);
    close_end(&a);
    close_end(&b);
}

CASE(device_memory_is_reached_by_offset) {
    struct end a, b;
    open_pair(&a, &b, (struct shape){0});
    struct ibv_dm *dm = ibv_alloc_dm(b.context, &(struct ibv_alloc_dm_attr){.length = 256});
    CHECK(dm);
    struct ibv_mr *mr = ibv_reg_dm_mr(b.pd, dm, 128, 128, ALL_ACCESS | IBV_ACCESS_ZERO_BASED);
    CHECK(mr);
    write_to(&a, 16, mr->rkey, IBV_WC_SUCCESS);
    char found[8];
    EQUAL(ibv_memcpy_from_dm(found, dm, 128 + 16, 8), 0);
    CHECK(!strcmp(found, "8 bytes"));
    EQUAL(ibv_free_dm(dm), EBUSY);
    CHECK(!ibv_dereg_mr(mr) && !ibv_free_dm(dm));
    close_end(&a);
    close_end(&b);
}

/* A GID goes with its address and the others keep their places (Linux, roce_gid_mgmt.c). A wildcard listener covers
 * a new device (cma_add_one), and the users of one that is removed are told (cma_remove_one, ib_uverbs_remove_one).
 * SPDK and Ceph outlive such changes. */
#include "case.h"

#include <dirent.h>

#define NEW_LINK "ip link add eth5 type veth peer name wire5 && ip link set wire5 addrgenmode none &&" \
    "ip link set eth5 addrgenmode none && ip link set wire5 up && ip link set eth5 up &&" \
    "ip address add 10.79.5.1/24 dev eth5"

static int descriptors(void) {
    int count = 0;
    DIR *directory = NEED(opendir("/proc/self/fd"));
    while (readdir(directory)) count++;
    return closedir(directory), count;
}

static void await_descriptors(bool are_more, int than) {
    for (int ms = 0; (descriptors() > than) != are_more; ms += 10, usleep(10000))
        if (ms > limit_ms(3000)) FAIL("%s %d descriptors, got %d", are_more ? "over" : "at most", than, descriptors());
}

static struct ibv_async_event await_event(struct ibv_context *context, enum ibv_event_type type) {
    struct ibv_async_event event = {0};
    for (; event.event_type != type; ibv_ack_async_event(&event)) {
        if (!readable(context->async_fd, limit_ms(3000))) FAIL("%s, got no event", ibv_event_type_str(type));
        MUST(ibv_get_async_event(context, &event));
    }
    return event;
}

static int index_of(struct ibv_context *context, const char *ip) {
    union ibv_gid gid;
    for (int i = 0; i < 16; i++)
        if (!ibv_query_gid(context, 1, i, &gid) && ((in_addr_t *)gid.raw)[3] == inet_addr(ip)) return i;
    return -1;
}

static void change(struct ibv_context *context, const char *command) {
    configure(command);
    await_event(context, IBV_EVENT_GID_CHANGE);
}

int main(void) {
    struct rdma_cm_id *listener = make_id();
    MUST(rdma_bind_addr(listener, AT(INADDR_ANY)) ?: rdma_listen(listener, 1));
    struct ibv_context *context = open_first();
    int before = descriptors();

    change(context, "ip address add 10.79.8.1/24 dev eth0");
    change(context, "ip address add 10.79.9.1/24 dev eth0");
    int kept = index_of(context, "10.79.9.1");
    change(context, "ip address delete 10.79.8.1/24 dev eth0");
    if (index_of(context, "10.79.8.1") >= 0) FAIL("no GID for a deleted address, got one");
    if (kept < 0 || index_of(context, "10.79.9.1") != kept) FAIL("a GID to keep index %d, got another", kept);
    change(context, "ip address delete 10.79.9.1/24 dev eth0");
    await_descriptors(false, before);

    configure(NEW_LINK);
    await_descriptors(true, before + 8);
    configure("ip link delete eth5");
    await_descriptors(false, before);

    configure(NEW_LINK);
    struct rdma_cm_id *client = dial(inet_addr("10.79.5.1"), NULL);
    answer(expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST).id);
    expect(client, RDMA_CM_EVENT_ESTABLISHED);
    change(client->verbs, "ip address delete 10.79.5.1/24 dev eth5");
    struct ibv_gid_entry entry;
    int found = ibv_query_gid_table(client->verbs, &entry, 1, 0), refusal = ibv_query_gid_table(client->verbs, &entry, 0, 0);
    if (found || refusal != -EINVAL) FAIL("no GID, and -EINVAL with no room, got %d and %d", found, refusal);
    configure("ip link delete eth5");
    expect(client, RDMA_CM_EVENT_DEVICE_REMOVAL);
    int port = await_event(client->verbs, IBV_EVENT_DEVICE_FATAL).element.port_num;
    if (port) FAIL("no port in an event of the whole device, got %d", port);
}

/* The asynchronous API, with both ends in one process. Linux passes the same cases. */
#include "ids.h"

#include <dirent.h>
#include <limits.h>
#include <fcntl.h>
#include <pthread.h>

struct pair {
    struct rdma_event_channel *client_events, *server_events;
    struct rdma_cm_id *listener, *client, *server;
    struct rdma_addrinfo *address;
};

static uint8_t last_data[256];

/* Takes the next event, which must be of this type, and acknowledges it. */
static struct rdma_cm_event next(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    EQUAL(rdma_get_cm_event(channel, &event), 0);
    struct rdma_cm_event copy = *event;
    if (copy.param.conn.private_data)
        memcpy(last_data, copy.param.conn.private_data, copy.param.conn.private_data_len);
    EQUAL(rdma_ack_cm_event(event), 0);
    EQUAL(copy.event, type);
    return copy;
}

static struct pair listen_in(enum rdma_port_space space)
{
    struct pair pair = {rdma_create_event_channel(), rdma_create_event_channel()};
    pair.address = lookup("7502", 0, space);
    EQUAL(rdma_create_id(pair.server_events, &pair.listener, &last_data, space), 0);
    EQUAL(rdma_bind_addr(pair.listener, pair.address->ai_dst_addr), 0);
    EQUAL(rdma_listen(pair.listener, 0), 0);
    return pair;
}

static void resolve(struct pair *pair)
{
    EQUAL(rdma_create_id(pair->client_events, &pair->client, NULL, pair->listener->ps), 0);
    EQUAL(rdma_resolve_addr(pair->client, NULL, pair->address->ai_dst_addr, 2000), 0);
    next(pair->client_events, RDMA_CM_EVENT_ADDR_RESOLVED);
    EQUAL(rdma_resolve_route(pair->client, 2000), 0);
    next(pair->client_events, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

static void give_qp(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr attr = small_qp(id->qp_type);
    EQUAL(rdma_create_qp(id, NULL, &attr), 0);
}

static struct rdma_cm_event ask(struct pair *pair, struct rdma_conn_param *param)
{
    resolve(pair);
    give_qp(pair->client);
    EQUAL(rdma_connect(pair->client, param), 0);
    struct rdma_cm_event request = next(pair->server_events, RDMA_CM_EVENT_CONNECT_REQUEST);
    pair->server = request.id;
    give_qp(pair->server);
    return request;
}

static void establish(struct pair *pair)
{
    ask(pair, NULL);
    EQUAL(rdma_accept(pair->server, NULL), 0);
    next(pair->client_events, RDMA_CM_EVENT_ESTABLISHED);
    next(pair->server_events, RDMA_CM_EVENT_ESTABLISHED);
}

static void destroy(struct rdma_cm_id **id)
{
    if (*id)
        rdma_destroy_ep(*id);
    *id = NULL;
}

static void finish(struct pair *pair)
{
    destroy(&pair->client);
    destroy(&pair->server);
    destroy(&pair->listener);
    rdma_freeaddrinfo(pair->address);
    rdma_destroy_event_channel(pair->client_events);
    rdma_destroy_event_channel(pair->server_events);
}

CASE(a_handshake_carries_parameters_and_private_data)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    uint8_t data[196];
    memset(data, 0x5A, sizeof data);
    struct rdma_conn_param param = {data, 56, .responder_resources = 2, .initiator_depth = 4, .retry_count = 5};
    struct rdma_cm_event event = ask(&pair, &param);
    CHECK(event.listen_id == pair.listener && pair.server->context == &last_data);
    CHECK(event.param.conn.private_data_len == 56 && !memcmp(last_data, data, 56));
    CHECK(event.param.conn.responder_resources == 4 && event.param.conn.initiator_depth == 2);
    EQUAL(event.param.conn.qp_num, pair.client->qp->qp_num);
    EQUAL(rdma_get_dst_port(pair.server), rdma_get_src_port(pair.client));
    EQUAL(rdma_get_src_port(pair.server), rdma_get_dst_port(pair.client));

    param = (struct rdma_conn_param){data, 196, .responder_resources = 4, .initiator_depth = 1, .rnr_retry_count = 3};
    EQUAL(rdma_accept(pair.server, &param), 0);
    event = next(pair.client_events, RDMA_CM_EVENT_ESTABLISHED);
    CHECK(event.param.conn.private_data_len == 196 && !memcmp(last_data, data, 196));
    next(pair.server_events, RDMA_CM_EVENT_ESTABLISHED);
    struct ibv_qp_attr client = attributes_of(pair.client->qp), server = attributes_of(pair.server->qp);
    CHECK(client.qp_state == IBV_QPS_RTS && server.qp_state == IBV_QPS_RTS);
    CHECK(client.max_rd_atomic == 4 && client.max_dest_rd_atomic == 1 && server.max_rd_atomic == 1);
    CHECK(client.rnr_retry == 3 && server.retry_cnt == 5);
    EQUAL(client.path_mtu, pair.client->route.path_rec->mtu);
    finish(&pair);
}

CASE(a_disconnection_flushes_and_reaches_both_ends)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    struct ibv_wc wc;
    establish(&pair);
    EQUAL(rdma_post_recvv(pair.client, NULL, NULL, 0), 0);
    EQUAL(rdma_disconnect(pair.client), 0);
    CHECK(rdma_get_recv_comp(pair.client, &wc) == 1 && wc.status == IBV_WC_WR_FLUSH_ERR);
    next(pair.server_events, RDMA_CM_EVENT_DISCONNECTED);
    EQUAL(rdma_disconnect(pair.server), 0);
    next(pair.client_events, RDMA_CM_EVENT_DISCONNECTED);
    finish(&pair);
}

CASE(destroying_an_id_tells_its_peer)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    establish(&pair);
    destroy(&pair.server);
    next(pair.client_events, RDMA_CM_EVENT_DISCONNECTED);
    destroy(&pair.client);

    ask(&pair, NULL);
    destroy(&pair.server);
    EQUAL(next(pair.client_events, RDMA_CM_EVENT_REJECTED).status, CONSUMER);
    destroy(&pair.client);

    resolve(&pair);
    give_qp(pair.client);
    EQUAL(rdma_connect(pair.client, NULL), 0);
    CHECK(readable(pair.server_events->fd, 60000));
    destroy(&pair.listener);
    CHECK(!readable(pair.server_events->fd, 0));
    EQUAL(next(pair.client_events, RDMA_CM_EVENT_REJECTED).status, CONSUMER);
    finish(&pair);
}

CASE(misuse_is_refused)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    uint8_t data[57] = {0};
    EQUAL(rdma_create_id(pair.client_events, &pair.client, NULL, RDMA_PS_TCP), 0);
    FAILS(rdma_bind_addr(pair.client, pair.address->ai_dst_addr), EADDRINUSE);
    struct sockaddr_in elsewhere = {AF_INET, 0, {htonl(0xC0000201)}};
    EQUAL(rdma_bind_addr(pair.client, (struct sockaddr *)&elsewhere), -1);
    destroy(&pair.client);
    resolve(&pair);
    FAILS(rdma_connect(pair.client, NULL), EINVAL);
    FAILS(rdma_disconnect(pair.client), EINVAL);
    give_qp(pair.client);
    FAILS(rdma_connect(pair.client, &(struct rdma_conn_param){.initiator_depth = 200}), EINVAL);
    FAILS(rdma_connect(pair.client, &(struct rdma_conn_param){data, sizeof data}), EINVAL);
    finish(&pair);
}

CASE(an_id_takes_its_events_to_another_channel)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    struct rdma_cm_event *event;
    EQUAL(fcntl(pair.client_events->fd, F_SETFL, O_NONBLOCK), 0);
    FAILS(rdma_get_cm_event(pair.client_events, &event), EAGAIN);
    EQUAL(rdma_create_id(pair.client_events, &pair.client, NULL, RDMA_PS_TCP), 0);
    EQUAL(rdma_resolve_addr(pair.client, NULL, pair.address->ai_dst_addr, 2000), 0);
    CHECK(readable(pair.client_events->fd, 60000));
    EQUAL(rdma_migrate_id(pair.client, pair.server_events), 0);
    CHECK(!readable(pair.client_events->fd, 0));
    CHECK(next(pair.server_events, RDMA_CM_EVENT_ADDR_RESOLVED).id == pair.client);
    EQUAL(rdma_migrate_id(pair.client, NULL), 0);
    EQUAL(rdma_resolve_route(pair.client, 2000), 0);
    EQUAL(pair.client->event->event, RDMA_CM_EVENT_ROUTE_RESOLVED);
    finish(&pair);
}

CASE(a_datagram_service_names_its_qp)
{
    struct pair pair = listen_in(RDMA_PS_UDP);
    ask(&pair, &(struct rdma_conn_param){"who?", 5});
    EQUAL(strcmp((char *)last_data, "who?"), 0);
    EQUAL(rdma_accept(pair.server, &(struct rdma_conn_param){"me", 3}), 0);
    struct rdma_ud_param found = next(pair.client_events, RDMA_CM_EVENT_ESTABLISHED).param.ud;
    CHECK(found.qp_num == pair.server->qp->qp_num && found.qkey == RDMA_UDP_QKEY);
    EQUAL(strcmp((char *)last_data, "me"), 0);
    CHECK(!memcmp(&found.ah_attr.grh.dgid, &pair.server->route.addr.addr.ibaddr.sgid, 16));
    finish(&pair);
}

static struct rdma_cm_id *new_id(struct pair *pair, enum rdma_port_space space)
{
    struct rdma_cm_id *id;
    EQUAL(rdma_create_id(pair->client_events, &id, NULL, space), 0);
    return id;
}

static int set_switch(struct rdma_cm_id *id, int name, int value)
{
    return rdma_set_option(id, RDMA_OPTION_ID, name, &value, sizeof value);
}

/* All but the last of the clients' requests have found room in the backlog. */
static void take_held_back_requests(struct pair *pair, struct rdma_cm_id **clients, int count)
{
    struct rdma_cm_id *servers[count];
    /* By now the last has been dropped so often that its next try is far off. */
    usleep(1400000);
    for (int i = 0; i < count; i++) {
        EQUAL(readable(pair->server_events->fd, 0), i < count - 1);
        servers[i] = next(pair->server_events, RDMA_CM_EVENT_CONNECT_REQUEST).id;
    }
    for (int i = 0; i < count; i++) {
        destroy(&servers[i]);
        destroy(&clients[i]);
    }
    pair->client = NULL;
    finish(pair);
}

CASE(a_backlog_holds_back_requests_until_the_program_takes_some)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    struct rdma_cm_id *clients[3];
    destroy(&pair.listener);
    EQUAL(rdma_create_id(pair.server_events, &pair.listener, NULL, RDMA_PS_TCP), 0);
    EQUAL(rdma_bind_addr(pair.listener, pair.address->ai_dst_addr), 0);
    EQUAL(rdma_listen(pair.listener, 2), 0);
    for (int i = 0; i < 3; i++) {
        resolve(&pair);
        give_qp(clients[i] = pair.client);
        EQUAL(rdma_connect(pair.client, NULL), 0);
    }
    take_held_back_requests(&pair, clients, 3);
}

static int bind_to(struct rdma_cm_id *id, in_addr_t ip, int port)
{
    return rdma_bind_addr(id, (struct sockaddr *)&(struct sockaddr_in){AF_INET, htons(port), {ip}});
}

CASE(ports_clash_by_the_rules_of_linux)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    in_addr_t ip = ((struct sockaddr_in *)pair.address->ai_dst_addr)->sin_addr.s_addr;
    struct rdma_cm_id *ids[5];
    for (int i = 0; i < 5; i++) {
        ids[i] = new_id(&pair, RDMA_PS_TCP);
        EQUAL(set_switch(ids[i], RDMA_OPTION_ID_REUSEADDR, i >= 3), 0);
    }
    FAILS(bind_to(ids[0], INADDR_ANY, 7502), EADDRNOTAVAIL);
    EQUAL(bind_to(ids[0], INADDR_ANY, 7503), 0);
    FAILS(bind_to(ids[1], ip, 7503), EADDRNOTAVAIL);
    CHECK(!ids[1]->verbs);

    FAILS(bind_to(ids[3], ip, 7502), EADDRINUSE);
    EQUAL(bind_to(ids[3], ip, 7504), 0);
    EQUAL(bind_to(ids[4], ip, 7504), 0);
    FAILS(bind_to(ids[2], ip, 7504), EADDRINUSE);
    FAILS(rdma_listen(ids[3], 1), EADDRINUSE);
    destroy(&ids[4]);
    FAILS(bind_to(ids[2], ip, 7504), EADDRINUSE);
    EQUAL(rdma_listen(ids[3], 1), 0);
    for (int i = 0; i < 5; i++)
        destroy(&ids[i]);
    finish(&pair);
}

CASE(disconnecting_too_early_still_flushes)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    resolve(&pair);
    give_qp(pair.client);
    EQUAL(attributes_of(pair.client->qp).qp_access_flags, 0);
    FAILS(rdma_disconnect(pair.client), EINVAL);
    EQUAL(attributes_of(pair.client->qp).qp_state, IBV_QPS_ERR);
    finish(&pair);
}

CASE(disconnecting_a_listener_does_nothing)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    EQUAL(rdma_disconnect(pair.listener), 0);
    struct rdma_cm_id *wildcard = new_id(&pair, RDMA_PS_TCP);
    EQUAL(rdma_listen(wildcard, 1), 0);
    FAILS(rdma_disconnect(wildcard), EINVAL);
    destroy(&wildcard);
    establish(&pair);
    finish(&pair);
}

CASE(a_source_port_is_reserved_until_its_id_is_destroyed)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    struct rdma_cm_id *other = new_id(&pair, RDMA_PS_TCP);
    resolve(&pair);
    struct sockaddr_storage source = pair.client->route.addr.src_storage;
    FAILS(rdma_bind_addr(other, (struct sockaddr *)&source), EADDRINUSE);
    destroy(&pair.client);
    EQUAL(rdma_bind_addr(other, (struct sockaddr *)&source), 0);
    destroy(&other);
    finish(&pair);
}

/* Among so many that were chosen by chance, some would be the same. */
CASE(source_ports_differ)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    struct rdma_cm_id *ids[900];
    static bool is_taken[1 << 16];
    for (size_t i = 0; i < COUNT(ids); i++) {
        resolve(&pair);
        uint16_t port = rdma_get_src_port(ids[i] = pair.client);
        CHECK(!is_taken[port]);
        is_taken[port] = true;
    }
    for (size_t i = 0; i < COUNT(ids); i++)
        destroy(&ids[i]);
    pair.client = NULL;
    finish(&pair);
}

CASE(a_path_lives_half_as_long_as_the_ack_timeout)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    establish(&pair);
    EQUAL(pair.client->route.path_rec->packet_life_time + 1, attributes_of(pair.client->qp).timeout);
    finish(&pair);
}

CASE(options_and_steps_have_their_states)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    struct rdma_cm_id *id;
    uint8_t timeout = 14;
    FAILS(rdma_create_id(pair.client_events, &id, NULL, 0x999), EINVAL);
    FAILS(set_switch(pair.listener, RDMA_OPTION_ID_REUSEADDR, 1), EINVAL);
    FAILS(set_switch(pair.listener, RDMA_OPTION_ID_AFONLY, 1), EINVAL);
    FAILS(set_switch(pair.listener, 99, 1), ENOSYS);
    id = new_id(&pair, RDMA_PS_UDP);
    FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1), EINVAL);
    FAILS(rdma_bind_addr(id, &(struct sockaddr){AF_UNIX}), EINVAL);
    struct sockaddr_in6 no_scope = {AF_INET6, .sin6_addr.s6_addr = {0xfe, 0x80, [15] = 1}};
    FAILS(rdma_bind_addr(id, (struct sockaddr *)&no_scope), EINVAL);
    EQUAL(rdma_resolve_addr(id, NULL, pair.address->ai_dst_addr, 2000), 0);
    next(pair.client_events, RDMA_CM_EVENT_ADDR_RESOLVED);
    FAILS(rdma_resolve_route(id, 0), EINVAL);
    destroy(&id);

    ask(&pair, NULL);
    FAILS(rdma_notify(pair.server, IBV_EVENT_COMM_EST), EINVAL);
    EQUAL(rdma_accept(pair.server, NULL), 0);
    next(pair.client_events, RDMA_CM_EVENT_ESTABLISHED);
    next(pair.server_events, RDMA_CM_EVENT_ESTABLISHED);
    FAILS(rdma_notify(pair.server, IBV_EVENT_COMM_EST), EISCONN);
    FAILS(rdma_accept(pair.server, NULL), EINVAL);
    finish(&pair);
}

CASE(an_accept_that_fails_rejects)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    uint8_t data[197] = {0};
    ask(&pair, NULL);
    FAILS(rdma_accept(pair.server, &(struct rdma_conn_param){data, sizeof data}), EINVAL);
    EQUAL(next(pair.client_events, RDMA_CM_EVENT_REJECTED).status, CONSUMER);
    finish(&pair);
}

CASE(a_request_that_is_withdrawn_makes_no_event_and_cannot_be_accepted)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    struct rdma_cm_event *event;
    ask(&pair, NULL);
    destroy(&pair.client);
    CHECK(!readable(pair.server_events->fd, 500));
    FAILS(rdma_accept(pair.server, NULL), EINVAL);
    EQUAL(fcntl(pair.server_events->fd, F_SETFL, O_NONBLOCK), 0);
    FAILS(rdma_get_cm_event(pair.server_events, &event), EAGAIN);
    finish(&pair);
}

static void *wait_for_ever(void *channel)
{
    next(channel, RDMA_CM_EVENT_DEVICE_REMOVAL);
    return NULL;
}

CASE(a_waiting_thread_can_be_cancelled)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    pthread_t thread;
    void *outcome;
    EQUAL(pthread_create(&thread, NULL, wait_for_ever, pair.server_events), 0);
    EQUAL(pthread_cancel(thread), 0);
    CHECK(pthread_join(thread, &outcome) == 0 && outcome == PTHREAD_CANCELED);
    establish(&pair);
    finish(&pair);
}

CASE(cleaning_up_leaves_errno_alone)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    establish(&pair);
    errno = EDOM;
    EQUAL(rdma_disconnect(pair.client), 0);
    next(pair.server_events, RDMA_CM_EVENT_DISCONNECTED);
    finish(&pair);
    EQUAL(errno, EDOM);
}

/* The cases from here on are about veroce alone. */

CASE(what_is_left_out_says_so)
{
    struct pair pair = listen_in(RDMA_PS_UDP);
    FAILS(rdma_create_id(NULL, &pair.client, NULL, RDMA_PS_IPOIB), EOPNOTSUPP);
    finish(&pair);
}

/* $ADDRESS and 127.0.0.1 are on two devices. */
CASE(a_wildcard_listener_has_one_backlog)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    struct rdma_cm_id *clients[2];
    destroy(&pair.listener);
    EQUAL(rdma_create_id(pair.server_events, &pair.listener, NULL, RDMA_PS_TCP), 0);
    EQUAL(bind_to(pair.listener, INADDR_ANY, 7502) || rdma_listen(pair.listener, 1), 0);
    for (int i = 0; i < 2; i++) {
        resolve(&pair);
        give_qp(clients[i] = pair.client);
        EQUAL(rdma_connect(pair.client, NULL), 0);
        CHECK(readable(pair.server_events->fd, 60000));
        ((struct sockaddr_in *)pair.address->ai_dst_addr)->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    }
    CHECK(clients[0]->verbs != clients[1]->verbs);
    take_held_back_requests(&pair, clients, 2);
}

/* The fewest over a while, since a ring's reader closes its end only when it notices that the writer has gone. */
static long descriptors(void)
{
    long fewest = LONG_MAX;
    for (int look = 0; look < 100; look++, usleep(2000)) {
        long count = 0;
        DIR *directory = opendir("/proc/self/fd");
        while (readdir(directory))
            count++;
        closedir(directory);
        fewest = count < fewest ? count : fewest;
    }
    return fewest;
}

static long resident_kib(void)
{
    long pages;
    FILE *statm = fopen("/proc/self/statm", "r");
    EQUAL(fscanf(statm, "%*d %ld", &pages), 1);
    fclose(statm);
    return pages * (getpagesize() / 1024);
}

/* Makes $COUNT connections, then ends them all, with every event waiting in one queue. */
CASE(many_at_once)
{
    int count = atoi(getenv("COUNT"));
    struct pair pair = listen_in(RDMA_PS_TCP), *all = calloc(count, sizeof *all);
    struct ibv_cq *cq = ibv_create_cq(pair.listener->verbs, 16, NULL, NULL, 0);
    struct ibv_qp_init_attr attr = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
    for (int i = 0; i < count; i++) {
        resolve(&pair);
        EQUAL(rdma_create_qp(pair.client, NULL, &attr) || rdma_connect(pair.client, NULL), 0);
        pair.server = next(pair.server_events, RDMA_CM_EVENT_CONNECT_REQUEST).id;
        EQUAL(rdma_create_qp(pair.server, NULL, &attr) || rdma_accept(pair.server, NULL), 0);
        next(pair.client_events, RDMA_CM_EVENT_ESTABLISHED);
        next(pair.server_events, RDMA_CM_EVENT_ESTABLISHED);
        all[i] = pair;
    }
    for (int i = 0; i < count; i++)
        destroy(&all[i].client);
    CHECK(readable(pair.server_events->fd, 60000));
    for (int i = 0; i < count; i++)
        destroy(&all[i].server);
}

/* One connection, which the other process makes with `connect_and_stay`. */
CASE(accept_and_await_the_end)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    setbuf(stdout, NULL);
    puts("listening");
    give_qp(pair.server = next(pair.server_events, RDMA_CM_EVENT_CONNECT_REQUEST).id);
    EQUAL(rdma_accept(pair.server, NULL), 0);
    next(pair.server_events, RDMA_CM_EVENT_ESTABLISHED);
    puts("established");
    next(pair.server_events, RDMA_CM_EVENT_DISCONNECTED);
    puts("disconnected");
}

CASE(connect_and_stay)
{
    struct rdma_cm_id *id;
    struct ibv_qp_init_attr attr = small_qp(IBV_QPT_RC);
    EQUAL(rdma_create_ep(&id, lookup("7502", 0, RDMA_PS_TCP), NULL, &attr), 0);
    EQUAL(rdma_connect(id, NULL), 0);
    pause();
}

CASE(churn)
{
    struct pair pair = listen_in(RDMA_PS_TCP);
    for (int done = 1; done <= 12000; done++) {
        establish(&pair);
        EQUAL(rdma_disconnect(pair.client), 0);
        next(pair.server_events, RDMA_CM_EVENT_DISCONNECTED);
        destroy(&pair.server);
        next(pair.client_events, RDMA_CM_EVENT_DISCONNECTED);
        destroy(&pair.client);
        if (done == 2000 || done == 12000)
            printf("%ld %ld\n", descriptors(), resident_kib());
    }
    finish(&pair);
}

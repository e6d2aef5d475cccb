/* A libFuzzer target for all that rlx reads from other processes. An input's first
 * byte chooses the reader. Whatever the input says, the only sockets used are this program's own.
 *
 * For a longer run: tests/transport/fuzz.sh build/fuzz -runs=-1 -max_total_time=600 */
#include "fuzz.h"
#include "dial_own.h"

#include "base/log.h"
#include "transport/bootstrap/tree.h"
#include "transport/overlay/overlay.h"

#include "transport/bootstrap/root.c" // NOLINT(bugprone-suspicious-include): run without its thread

#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

static const rlx_secret secret = {.bytes = {42}};
static rlx_address home;
static rlx_listener *listener;

static void check_error(rlxResult_t result, int nranks)
{
    rlxErrorDetails_t details;
    rlx_error_explain(NULL, &details);
    if (result == rlxSuccess)
        return;
    require(strcmp(rlxGetErrorString(result), "unknown result") != 0 && result != rlxInProgress);
    require(strlen(rlx_error_last()) < RLX_MESSAGE_BYTES);
    require(details.rank >= -1 && details.rank < nranks && details.kind <= rlxErrorFailedEarlier);
}

static void read_id(input *in)
{
    rlxUniqueId id, valid;
    rlx_unique_id uid = {0}, again;
    const bool repair = take_byte(in) & 1;
    take(in, &id, sizeof id);
    if (repair) {
        const uint64_t sum = rlx_mix_bytes(RLX_VERSION_CODE, id.internal + 16, sizeof id - 16);
        rlx_unique_id_encode(&uid, &valid);
        memcpy(id.internal, valid.internal, 8);
        memcpy(id.internal + 8, &sum, sizeof sum);
    }
    if (rlx_unique_id_decode(&id, &uid) != rlxSuccess) {
        require(!repair);
        return;
    }
    require(strlen(rlx_address_describe(&uid.root).text) < sizeof(rlx_address_name));
    rlx_unique_id_encode(&uid, &id);
    require(rlx_unique_id_decode(&id, &again) == rlxSuccess);
    require(memcmp(&again, &uid, sizeof uid) == 0);
}

static int count_handshakes(rlx_handshake *last)
{
    int count = 0;
    for (int fd; rlx_listener_accept(listener, 0, last, &fd) == 0; count++)
        rlx_socket_close(&fd);
    return count;
}

/* A caller without the secret never gets in, even if it has seen a true opening. */
static void read_unauthenticated(input *in)
{
    const uint8_t how = take_byte(in);
    const rlx_token opening = {1, rlx_prove_opening(&secret, 1)};
    const struct linger reset = {.l_onoff = 1};
    rlx_handshake handshake;
    int fd;
    require(rlx_socket_dial(&home, how & 1 ? home.node : 0, INFINITY, &fd) == 0);
    if (how & 2)
        rlx_socket_send(fd, &opening, sizeof opening, 0);
    for (size_t at = 0, piece = 1 + in->left / (1 + how / 64); at < in->left; at += piece) {
        rlx_socket_send(fd, in->at + at, rlx_min(piece, in->left - at), 0);
        require(count_handshakes(&handshake) == 0);
    }
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    rlx_socket_close(&fd);
    require(count_handshakes(&handshake) == 0);
}

/* Short inputs make likely handshakes, and long ones any at all. Each goes through the listener. */
static rlx_handshake take_handshake(input *in)
{
    rlx_handshake handshake = {.version = RLX_VERSION_CODE, .timeout = 60};
    const uint8_t shape = take_byte(in);
    int fd;
    if (shape & 128) {
        take(in, &handshake, sizeof handshake);
    } else {
        handshake.kind = shape % 8 < 4 ? RLX_HANDSHAKE_HELLO : shape % 4 + 1;
        handshake.process = shape & 8 ? rlx_process_token() : 0;
        handshake.rank = take_byte(in) % 6 - 1;
        handshake.nranks = take_byte(in) % 5;
        handshake.address.name = take_byte(in) % 8;
        const uint8_t state = take_byte(in);
        handshake.join = (rlx_join_state){.heartbeat = 30,
                                          .name = handshake.rank,
                                          .name_limit = handshake.nranks,
                                          .stage = state % 4,
                                          .on_network = state & 4,
                                          .watched = state & 8};
        if (shape & 16)
            take(in, &handshake.error, offsetof(rlx_error, message) + 4);
    }
    handshake.secret = secret;
    require(dial_own(listener, &home, home.node, &handshake, INFINITY, &fd) == 0);
    rlx_socket_close(&fd);
    require(count_handshakes(&handshake) == 1);
    require(strlen(rlx_address_describe(&handshake.address).text) < sizeof(rlx_address_name));
    check_error(rlx_error_raise(&handshake.error), RLX_MAX_RANKS);
    return handshake;
}

static void read_as_root(input *in)
{
    rlx_address at = {.node = home.node};
    rlx_root *r = rlx_root_new(home.node);
    require(r && rlx_listener_open(&at, &secret, &r->listener) == rlxSuccess);
    for (int i = 0; i < 12 && in->left && r->listener; i++) {
        rlx_handshake handshake = take_handshake(in);
        const uint8_t then = take_byte(in);
        int fd = -1;
        /* The root probes this address, so it has no endpoints, and is this listener's or nobody's.
         */
        handshake.address = (rlx_address){.node = home.node + (then & 8),
                                          .name = home.name + handshake.address.name % 8};
        rlx_root_handle(r, &handshake, &fd);
        if (then & 4 && r->arrivals && r->listener)
            run_checks(r, rlx_now() + (then & 1) * RLX_ROOT_RETRY_SECONDS +
                              (then & 2) * LINGER_SECONDS);
        count_handshakes(&handshake);
    }
    check_error(rlx_error_raise(&r->status.preamble.error), RLX_MAX_RANKS);
    rlx_root_free(r);
}

/* Pieces of the input, some with a frame in front and filled up to that frame's length. */
static void send_frames(input *in, int fd)
{
    static const size_t lengths[] = {0, 1, 8, 32, sizeof(rlx_error), 32 + sizeof(rlx_error)};
    for (uint8_t how, count = 0; count < 8 && (how = take_byte(in)); count++) {
        const rlx_frame frame = {how % 5, how & 3, lengths[how / 5 % RLX_COUNT_OF(lengths)]};
        uint8_t body[1024];
        const size_t given = rlx_min(take_byte(in), in->left);
        memset(body, how & 128 ? 'x' : 0, sizeof body);
        take(in, body, given);
        if (frame.kind)
            rlx_socket_send(fd, &frame, sizeof frame, 0);
        rlx_socket_send(fd, body, frame.kind ? frame.bytes : given, 0);
    }
}

/* Rank 2 of 4, between its parent and its child. */
static void read_tree(input *in)
{
    rlx_bootstrap b = {0};
    int ends[2][2], passed = -1;
    void *all = NULL;
    const uint8_t exchange = take_byte(in) % 3;
    rlx_tree_init(&b, 2, 4, &(rlx_settings){.timeout = 1});
    for (int i = 0; i < 2; i++) {
        require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends[i]) == 0);
        send_frames(in, ends[i][1]);
        shutdown(ends[i][1], SHUT_WR);
    }
    b.parent = ends[0][0];
    b.children[0] = ends[1][0];
    check_error(exchange == 0   ? rlx_bootstrap_agree(&b, "", rlxSuccess)
                : exchange == 1 ? rlx_bootstrap_allgather(&b, &(uint64_t){0}, 8, &all)
                                : rlx_bootstrap_share_fd(&b, 0, &passed),
                4);
    require(passed < 0);
    free(all);
    rlx_bootstrap_close(&b);
    close(ends[0][1]);
    close(ends[1][1]);
}

#define NOTE_RANKS 5

static void touch(uint64_t rank) { require(rank < NOTE_RANKS); }

static void touch_error(const rlx_error *error)
{
    require(error->result != rlxSuccess);
    check_error(rlx_error_raise(error), NOTE_RANKS);
    require(strnlen(error->message, sizeof error->message) < sizeof error->message);
    if (error->cause.peer_state)
        touch(error->cause.blamed - 1);
}

/* Stands in for the watchdog, which uses these numbers as indices. */
static void hear_note(void *user, rlx_neighbour *neighbour, const rlx_control_message *message)
{
    const uint64_t kind = message->kind;
    require(!user && neighbour->rank == 1 && kind <= RLX_CONTROL_GROWN);
    for (int path = 0; path < 2 && kind <= RLX_CONTROL_GOODBYE; path++) {
        const rlx_history *history = &message->status.histories[path];
        require(history->count <= RLX_COUNT_OF(history->calls));
    }
    for (uint32_t i = 0; kind == RLX_CONTROL_QUERY && i < message->query.count; i++)
        touch(message->query.answers[i].rank);
    for (uint64_t i = 0; kind == RLX_CONTROL_VOTES && i < message->votes.count; i++)
        touch(message->votes.votes[i].rank);
    require(kind != RLX_CONTROL_QUERY || message->query.path < RLX_PATHS);
    for (uint64_t i = 0; kind == RLX_CONTROL_LOSSES && i < message->losses.count; i++)
        touch(message->losses.losses[i].rank);
    if (kind >= RLX_CONTROL_GO)
        touch(message->decision.author);
    if (kind == RLX_CONTROL_FAILURE || (kind > RLX_CONTROL_GO && kind < RLX_CONTROL_GROW))
        touch_error(kind == RLX_CONTROL_FAILURE ? &message->failure : &message->decision.error);
}

static void note_added(void *user, rlx_neighbour *neighbour)
{
    require(!user && neighbour->fd < 0);
}
static void note_opened(void *user, rlx_neighbour *neighbour)
{
    require(!user && neighbour->fd >= 0);
}

static void note_broke(void *user, rlx_neighbour *neighbour, int errnum)
{
    require(!user && neighbour->fd < 0 && (errnum == EBADMSG || errnum == ECONNRESET));
}

static void read_messages(input *in)
{
    static const rlx_overlay_events events = {note_added, note_opened, hear_note, note_broke, NULL};
    static const rlx_settings loopback = {.ifname = "=lo"};
    rlx_overlay o = {0, NOTE_RANKS, .events = &events};
    struct epoll_event event;
    int ends[2], epoll = rlx_socket_open_epoll();
    require(rlx_overlay_open(&o, true, &loopback) == rlxSuccess);
    require(rlx_overlay_start(&o, epoll) == rlxSuccess);
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    rlx_neighbour_attach(rlx_overlay_find(&o, 1), ends[0], 1);
    for (int i = 0; i < 4 && in->left; i++) {
        rlx_control_message message = {take_byte(in) % 10, {{0}}};
        take(in, message.bytes, rlx_min(4 * take_byte(in), sizeof message.bytes));
        rlx_socket_send(ends[1], &message, sizeof message, 0);
    }
    rlx_socket_send(ends[1], in->at, in->left, 0);
    close(ends[1]);
    require(epoll_wait(epoll, &event, 1, 0) == 1);
    rlx_neighbour_serve(event.data.ptr);
    rlx_overlay_close(&o);
    rlx_socket_close(&epoll);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static void (*const readers[])(input *) = {
        read_id,         read_unauthenticated, read_as_root,     read_tree,
        read_messages,   read_tls_handshake,   read_tls_records, read_endpoints,
        read_tcp_frames, read_resumable};
    if (!listener) {
        rlx_log_set_level(RLX_LOG_NONE);
        home = (rlx_address){.node = 1, .endpoints = {{AF_INET, .host = {127, 0, 0, 1}}}};
        require(rlx_listener_open(&home, &secret, &listener) == rlxSuccess);
    }
    input in = {data, size};
    if (size)
        readers[take_byte(&in) % RLX_COUNT_OF(readers)](&in);
    return 0;
}

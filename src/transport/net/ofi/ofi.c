/* The libfabric network: its instances and their registered memory. */
#include "transport/net/ofi/ofi.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "transport/net/exit_guard.h"
#include "transport/net/registry.h"

#include <rdma/fi_cm.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/timerfd.h>
#include <unistd.h>

#define SLOTS_BYTES ((RLX_OFI_RECEIVE_SLOTS + RLX_OFI_SEND_SLOTS) * RLX_OFI_SLOT_BYTES)
#define LOCAL_ACCESS (FI_SEND | FI_RECV | FI_READ | FI_WRITE)
#define SECONDS_TO_NAP 1e-3
#define SECONDS_TO_END_RECEIVES 0.1

/* A poll may handle just one of a provider's own completions, and need not say so. */
#define POLLS_TO_EMPTY 512

/* The receiver of a longer message reads it, under ofi_rxm. */
#define MOST_WITHOUT_READ (16 * RLX_KIB)

/* A key that rlx chooses is one that no outsider can guess. */
int rlx_ofi_register(rlx_ofi *ofi, void *data, size_t bytes, uint64_t access, struct fid_mr **mr)
{
    const struct fi_domain_attr *domain = ofi->info->domain_attr;
    const uint64_t claim[] = {ofi->setup->rank, ofi->keys_made++};
    const uint64_t key = rlx_net_proof(ofi->setup, claim, sizeof claim) >>
                         (65 - 8 * rlx_min(rlx_max(domain->mr_key_size, 1), sizeof key));
    int status = fi_mr_reg(ofi->domain, data, bytes, access, 0,
                           domain->mr_mode & FI_MR_PROV_KEY ? 0 : key, 0, mr, NULL);
    if (status || !(domain->mr_mode & FI_MR_ENDPOINT))
        return status;
    status = fi_mr_bind(*mr, &ofi->endpoint->fid, 0);
    return status ? status : fi_mr_enable(*mr);
}

static rlxResult_t add_region(rlx_ofi *ofi, rlx_ofi_region **region)
{
    if ((*region = calloc(1, sizeof **region)) && RLX_PUSH(ofi->regions, *region))
        return rlxSuccess;
    free(*region);
    return RLX_NO_MEMORY("a libfabric region");
}

static rlxResult_t ofi_register(void *net, void *data, size_t bytes, void **made, const void **key,
                                size_t *key_bytes)
{
    rlx_ofi *ofi = net;
    rlx_ofi_region *region;
    RLX_TRY(add_region(ofi, &region));
    RLX_TRY(rlx_ofi_check(rlx_ofi_register(ofi, data, bytes,
                                           LOCAL_ACCESS | FI_REMOTE_READ | FI_REMOTE_WRITE,
                                           &region->mr),
                          "register memory"));
    region->key = (rlx_ofi_key){
        fi_mr_key(region->mr),
        ofi->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? 0 : (uint64_t)data,
    };
    *made = region;
    *key = &region->key;
    *key_bytes = sizeof region->key;
    return rlxSuccess;
}

static rlxResult_t ofi_import(void *net, int rank, const void *key, size_t key_bytes, void **remote)
{
    (void)rank, (void)key_bytes;
    rlx_ofi_region *region;
    RLX_TRY(add_region(net, &region));
    *remote = memcpy(&region->key, key, sizeof region->key);
    return rlxSuccess;
}

static rlxResult_t ofi_connect(void *net, int rank, const void *address, size_t address_bytes)
{
    (void)address_bytes;
    rlx_ofi *ofi = net;
    rlx_ofi_peer *peer = rlx_ofi_find_peer(ofi, rank);
    __typeof__(ofi->address) theirs;
    if (!peer)
        return RLX_NO_MEMORY("a libfabric peer");
    memcpy(&theirs, address, sizeof theirs);
    if (!rlx_exit_guard_enter())
        peer->error = FI_ESHUTDOWN;
    else if (theirs.format != ofi->address.format)
        rlx_ofi_fail(ofi, peer, FI_EADDRNOTAVAIL, "its address is of another family");
    else if (fi_av_insert(ofi->av, theirs.name, 1, &peer->address, 0, NULL) != 1)
        rlx_ofi_fail(ofi, peer, FI_EADDRNOTAVAIL, NULL);
    rlx_exit_guard_leave();
    return rlxSuccess;
}

/* The timer stands in where the provider cannot wake a thread, or would not for a retry. */
static int ofi_arm(void *net)
{
    rlx_ofi *ofi = net;
    struct fid *cq = &ofi->cq->fid;
    const bool may_sleep =
        rlx_exit_guard_enter() && (!ofi->can_wake || fi_trywait(ofi->fabric, &cq, 1) == FI_SUCCESS);
    rlx_exit_guard_leave();
    if (!may_sleep)
        return -1;
    const bool naps = !ofi->can_wake || ofi->listed || ofi->receives.head;
    const struct itimerspec nap = {.it_value = rlx_timespec(naps ? SECONDS_TO_NAP : 0)};
    if (naps || ofi->timer_runs)
        timerfd_settime(ofi->timer, 0, &nap, NULL);
    ofi->timer_runs = naps;
    return ofi->events;
}

/* A peer for which the provider takes nothing more has no connection, and so nothing to lose. */
static bool is_owed(const rlx_ofi *ofi, const rlx_ofi_peer *peer)
{
    const rlxNetSetup_t *setup = ofi->setup;
    return peer && peer->has_worked && !peer->error && peer->posted &&
           !(setup->hasLeft && setup->hasLeft(setup->user, peer->rank));
}

static void deliver_sends(rlx_ofi *ofi, double seconds)
{
    const rlxNetSetup_t *setup = ofi->setup;
    const double deadline = rlx_now() + seconds;
    for (int rank = 0; rank < setup->nranks; rank++)
        if (ofi->peers[rank] && ofi->peers[rank]->has_worked)
            rlx_ofi_send_last(ofi, ofi->peers[rank]);
    for (int rank = 0; rank < setup->nranks; rank++) {
        for (int moved = 0; is_owed(ofi, ofi->peers[rank]); moved = 0) {
            if (rlx_now() >= deadline || (setup->abandoned && setup->abandoned(setup->user)) ||
                rlx_ofi_progress(ofi, &moved) != rlxSuccess)
                return;
            if (!moved)
                rlx_sleep(100e-6);
        }
    }
}

static bool is_receiving(const rlx_ofi *ofi)
{
    for (size_t i = 0; i < ofi->transfers.count; i++)
        if (ofi->transfers.at[i]->is_posted && ofi->transfers.at[i]->op == RLX_OFI_RECEIVE_BYTES)
            return true;
    return false;
}

/* Over verbs, ofi_rxm handles its last completions after it has closed a connection, and ends the
 * process if one of them needs that connection. So receives are cancelled or finished, and its
 * queue emptied.
 */
static void end_receives(rlx_ofi *ofi)
{
    const double deadline = rlx_now() + SECONDS_TO_END_RECEIVES;
    for (int rank = 0; rank < ofi->setup->nranks; rank++)
        if (ofi->peers[rank])
            rlx_ofi_fail(ofi, ofi->peers[rank], FI_ESHUTDOWN, NULL);
    for (int moved, polls = 0;
         polls < POLLS_TO_EMPTY || (is_receiving(ofi) && rlx_now() < deadline); polls++)
        if (rlx_ofi_progress(ofi, &moved) != rlxSuccess)
            return;
}

/* The tcp provider frees a message twice if it has begun to arrive and has no receive. */
static void match_arrivals(rlx_ofi *ofi)
{
    for (int moved = 1, polls = 0; moved && polls < POLLS_TO_EMPTY; polls++) {
        moved = 0;
        rlx_ofi_progress(ofi, &moved);
    }
}

#define CLOSE(object) ((object) ? (void)fi_close(&(object)->fid) : (void)0)

static void close_regions(rlx_ofi *ofi)
{
    for (size_t i = 0; i < ofi->transfers.count; i++)
        CLOSE(ofi->transfers.at[i]->own_mr);
    for (size_t i = 0; i < ofi->regions.count; i++)
        CLOSE(ofi->regions.at[i]->mr);
}

/* A region that is bound to the endpoint has to go first, and any other only when no transfer can
 * use it. */
static void close_objects(rlx_ofi *ofi)
{
    const bool are_bound = ofi->info && ofi->info->domain_attr->mr_mode & FI_MR_ENDPOINT;
    if (ofi->slots_region && strstr(rlx_ofi_version(), "verbs"))
        end_receives(ofi);
    else if (ofi->slots_region)
        match_arrivals(ofi);
    if (are_bound)
        close_regions(ofi);
    CLOSE(ofi->endpoint);
    if (!are_bound)
        close_regions(ofi);
    CLOSE(ofi->av);
    CLOSE(ofi->cq);
    CLOSE(ofi->domain);
    CLOSE(ofi->fabric);
    rlx_fi.freeinfo(ofi->info);
}

static void ofi_close(void *net, double seconds)
{
    rlx_ofi *ofi = net;
    ofi->closing = true;
    if (seconds > 0)
        deliver_sends(ofi, seconds);
    const bool may_close = rlx_exit_guard_enter();
    if (may_close)
        close_objects(ofi);
    rlx_exit_guard_leave();
    if (!may_close)
        return;

    for (int rank = 0; ofi->peers && rank < ofi->setup->nranks; rank++) {
        if (ofi->peers[rank]) {
            free(ofi->peers[rank]->serials_in.early.at);
            free(ofi->peers[rank]->detail);
        }
        free(ofi->peers[rank]);
    }
    for (size_t i = 0; i < ofi->transfers.count; i++) {
        free(ofi->transfers.at[i]->scratch);
        free(ofi->transfers.at[i]);
    }
    for (size_t i = 0; i < ofi->regions.count; i++)
        free(ofi->regions.at[i]);
    if (ofi->slots != MAP_FAILED)
        munmap(ofi->slots, SLOTS_BYTES);
    if (ofi->events >= 0)
        close(ofi->events);
    if (ofi->timer >= 0)
        close(ofi->timer);
    free(ofi->transfers.at);
    free(ofi->regions.at);
    free(ofi->peers);
    free(ofi);
}

static rlxResult_t watch(const rlx_ofi *ofi, int fd)
{
    if (fd < 0 || epoll_ctl(ofi->events, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {0}}))
        return RLX_FAIL_ERRNO(errno, "cannot wait for libfabric");
    return rlxSuccess;
}

/* Some providers, as EFA's, have no descriptor to wait on. That of "net" is always readable. */
static rlxResult_t open_queue(rlx_ofi *ofi)
{
    struct fi_cq_attr attr = {.format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD};
    int fd = -1;
    if ((ofi->events = epoll_create1(EPOLL_CLOEXEC)) >= 0)
        ofi->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    RLX_TRY(watch(ofi, ofi->timer));
    if (strcmp(ofi->info->fabric_attr->prov_name, "net") != 0 &&
        fi_cq_open(ofi->domain, &attr, &ofi->cq, NULL) == 0) {
        ofi->can_wake = fi_control(&ofi->cq->fid, FI_GETWAIT, &fd) == 0;
        return ofi->can_wake ? watch(ofi, fd) : rlxSuccess;
    }
    ofi->cq = NULL;
    attr.wait_obj = FI_WAIT_NONE;
    return rlx_ofi_check(fi_cq_open(ofi->domain, &attr, &ofi->cq, NULL), "open a completion queue");
}

static rlxResult_t open_endpoint(rlx_ofi *ofi)
{
    struct fi_av_attr av = {.type = ofi->info->domain_attr->av_type, .count = ofi->setup->nranks};
    size_t name_bytes = sizeof ofi->address.name;
    RLX_TRY(rlx_ofi_check(rlx_fi.fabric(ofi->info->fabric_attr, &ofi->fabric, NULL),
                          "open its fabric"));
    RLX_TRY(rlx_ofi_check(fi_domain(ofi->fabric, ofi->info, &ofi->domain, NULL), "open a domain"));
    RLX_TRY(open_queue(ofi));
    RLX_TRY(rlx_ofi_check(fi_av_open(ofi->domain, &av, &ofi->av, NULL), "open an address vector"));
    RLX_TRY(rlx_ofi_check(fi_endpoint(ofi->domain, ofi->info, &ofi->endpoint, NULL),
                          "open an endpoint"));
    RLX_TRY(rlx_ofi_check(fi_ep_bind(ofi->endpoint, &ofi->av->fid, 0), "bind an address vector"));
    RLX_TRY(rlx_ofi_check(fi_ep_bind(ofi->endpoint, &ofi->cq->fid, FI_TRANSMIT | FI_RECV),
                          "bind a completion queue"));
    RLX_TRY(rlx_ofi_check(fi_enable(ofi->endpoint), "enable an endpoint"));
    ofi->address.format = ofi->info->addr_format;
    return rlx_ofi_check(fi_getname(&ofi->endpoint->fid, ofi->address.name, &name_bytes),
                         "give its address");
}

static rlxResult_t open_slots(rlx_ofi *ofi)
{
    ofi->slots =
        mmap(NULL, SLOTS_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (ofi->slots == MAP_FAILED)
        return RLX_NO_MEMORY("libfabric's slots");
    madvise(ofi->slots, SLOTS_BYTES, MADV_DONTFORK); /* a fork must not move them from the card */
    RLX_TRY(add_region(ofi, &ofi->slots_region));
    RLX_TRY(rlx_ofi_check(
        rlx_ofi_register(ofi, ofi->slots, SLOTS_BYTES, LOCAL_ACCESS, &ofi->slots_region->mr),
        "register memory"));

    char *slot = ofi->slots;
    for (; ofi->nfree_slots < RLX_OFI_SEND_SLOTS; slot += RLX_OFI_SLOT_BYTES)
        ofi->free_slots[ofi->nfree_slots++] = slot;
    for (int i = 0; i < RLX_OFI_RECEIVE_SLOTS; i++, slot += RLX_OFI_SLOT_BYTES) {
        const rlxNetBuffer_t buffer = {slot, RLX_OFI_SLOT_BYTES, ofi->slots_region, NULL};
        rlx_ofi_transfer *transfer =
            rlx_ofi_new_transfer(ofi, &ofi->anyone, RLX_OFI_RECEIVE_PACKET, buffer);
        if (!transfer)
            return RLX_NO_MEMORY("libfabric's slots");
        rlx_ofi_submit(ofi, transfer);
    }
    return rlx_ofi_retry(ofi);
}

static rlxResult_t start(rlx_ofi *ofi)
{
    if (!(ofi->peers = calloc(ofi->setup->nranks, sizeof(rlx_ofi_peer *))))
        return RLX_NO_MEMORY("the libfabric network");
    RLX_TRY(rlx_ofi_choose_device(ofi->setup, &ofi->info));
    RLX_INFO("libfabric %s uses %s", rlx_ofi_version(), ofi->info->domain_attr->name);

    /* A provider ignores the bits of a tag that are above the highest in its format. */
    const uint64_t format = ofi->info->ep_attr->mem_tag_format;
    ofi->tag_mask = format ? UINT64_MAX >> __builtin_clzll(format) : UINT32_MAX;
    ofi->info->tx_attr->op_flags = 0;
    ofi->most_sent = rlx_ofi_can_read() ? SIZE_MAX : MOST_WITHOUT_READ;
    RLX_TRY(open_endpoint(ofi));
    return open_slots(ofi);
}

static rlxResult_t ofi_open(void *context, const rlxNetSetup_t *setup, void **net,
                            const void **address, size_t *address_bytes)
{
    (void)context;
    rlx_ofi *ofi = malloc(sizeof *ofi);
    if (!ofi)
        return RLX_NO_MEMORY("the libfabric network");
    *ofi = (rlx_ofi){setup, .events = -1, .timer = -1, .slots = MAP_FAILED};
    const rlxResult_t result = start(ofi);
    if (result != rlxSuccess) {
        ofi_close(ofi, 0);
        return result;
    }
    *net = ofi;
    *address = &ofi->address;
    *address_bytes = sizeof ofi->address;
    return rlxSuccess;
}

#define NETWORK(its_get)                                                                           \
    {                                                                                              \
        .size = sizeof(rlxNet_t), .name = "ofi", .open = ofi_open, .connect = ofi_connect,         \
        .registerMemory = ofi_register, .send = rlx_ofi_send, .progress = rlx_ofi_progress,        \
        .close = ofi_close, .arm = ofi_arm, .importKey = ofi_import, .put = rlx_ofi_put,           \
        .get = (its_get), .flush = rlx_ofi_flush                                                   \
    }

rlx_loaded_net rlx_net_load_ofi(void)
{
    static const rlxNet_t nets[] = {NETWORK(NULL), NETWORK(rlx_ofi_get)};
    const char *why = rlx_ofi_load();
    return (rlx_loaded_net){why ? NULL : &nets[rlx_ofi_can_read()], rlx_ofi_version(), why};
}

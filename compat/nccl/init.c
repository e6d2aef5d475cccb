/* The calls that make a communicator. */
#include "group.h"

#include <stdlib.h>
#include <string.h>

NCCL_EXPORT(ncclResult_t, ncclGetUniqueId, ncclUniqueId *id)
{
    const char *address = nccl_settings_address();
    NCCL_TRY(nccl_settings_apply());
    return nccl_from_rlx(address ? rlxGetUniqueIdAt((rlxUniqueId *)id, address)
                                 : rlxGetUniqueId((rlxUniqueId *)id));
}

static ncclResult_t clear(const char *function, ncclComm_t *out)
{
    if (!out)
        return NCCL_REFUSE("%s: the pointer for the new communicator is NULL", function);
    *out = NULL;
    return ncclSuccess;
}

/* The step may outlast the call's arguments. */
static ncclResult_t copy_items(nccl_step *s, const void *items, int count, size_t item_bytes)
{
    s->count = count;
    if (count == 0)
        return ncclSuccess;
    s->items = malloc(count * item_bytes);
    if (!s->items)
        return NCCL_FAIL(ncclSystemError, "out of memory for a call's arguments");
    memcpy(s->items, items, count * item_bytes);
    return ncclSuccess;
}

static ncclResult_t hand_out(nccl_step *s, ncclComm_t *out)
{
    NCCL_TRY(nccl_comm_new(s->settings.blocking, &s->child));
    s->child->references++;
    *out = s->child;
    return ncclSuccess;
}

/* A call that fails at once leaves NULL. Where its group or the background does, the program has
 * the handle already, and is to abort it. */
static ncclResult_t submit(nccl_step *s, ncclResult_t so_far, ncclComm_t *out)
{
    ncclComm_t child = so_far == ncclSuccess ? s->child : NULL;
    if (!child)
        return nccl_group_submit(s, so_far);

    child->references++; /* another thread may abort it */
    const ncclResult_t result = nccl_group_submit(s, so_far);
    if (result != ncclSuccess && result != ncclInProgress) {
        *out = NULL;
        child->references -= nccl_comm_claim(child);
    }
    nccl_comm_drop(child);
    return result;
}

typedef struct {
    int nranks, rank, nids;
    const ncclUniqueId *ids;
    const ncclConfig_t *config;
    const int *device;
} joining;

static ncclResult_t prepare_join(const char *function, const joining *j, ncclComm_t *out,
                                 nccl_step **step)
{
    NCCL_TRY(clear(function, out));
    NCCL_TRY(nccl_step_new(NCCL_JOIN, NULL, function, NCCL_NEEDS_HANDLE, step));
    nccl_step *s = *step;
    NCCL_TRY(nccl_settings_make(&s->settings, function, j->config, j->device));
    if (j->rank < 0 || j->rank >= j->nranks)
        return NCCL_REFUSE("%s: rank %d is out of range for %d ranks", function, j->rank,
                           j->nranks);
    if (!j->ids || j->nids < 1 || j->nids > j->nranks)
        return NCCL_REFUSE("%s: it takes 1 ID, or up to one for each of the %d ranks, and got %d",
                           function, j->nranks, j->ids ? j->nids : 0);
    if (j->rank == 0)
        nccl_settings_announce();
    s->nranks = j->nranks;
    s->rank = j->rank;
    NCCL_TRY(copy_items(s, j->ids, j->nids, sizeof *j->ids));
    return hand_out(s, out);
}

static ncclResult_t join(const char *function, ncclComm_t *out, joining j)
{
    nccl_step *s = NULL;
    const ncclResult_t result = prepare_join(function, &j, out, &s);
    return submit(s, result, out);
}

NCCL_EXPORT(ncclResult_t, ncclCommInitRank, ncclComm_t *comm, int nranks, ncclUniqueId id, int rank)
{
    return join(__func__, comm, (joining){nranks, rank, 1, &id, NULL, NULL});
}

NCCL_EXPORT(ncclResult_t, ncclCommInitRankConfig, ncclComm_t *comm, int nranks, ncclUniqueId id,
            int rank, ncclConfig_t *config)
{
    return join(__func__, comm, (joining){nranks, rank, 1, &id, config, NULL});
}

NCCL_EXPORT(ncclResult_t, ncclCommInitRankScalable, ncclComm_t *comm, int nranks, int rank,
            int nids, ncclUniqueId *ids, ncclConfig_t *config)
{
    return join(__func__, comm, (joining){nranks, rank, nids, ids, config, NULL});
}

static ncclResult_t prepare_all(ncclComm_t *comms, int nranks, const int *devices, ncclUniqueId *id)
{
    int count, unused;
    NCCL_TRY(clear("ncclCommInitAll", comms));
    NCCL_TRY(nccl_settings_find_device("ncclCommInitAll", &unused));
    NCCL_TRY(nccl_from_rlx(rlxGetDeviceCount(&count)));
    if (nranks < 1)
        return NCCL_REFUSE("ncclCommInitAll: ndev is %d, but takes 1 or more", nranks);
    for (int rank = 0; rank < nranks; rank++) {
        const int device = devices ? devices[rank] : rank;
        if (device < 0 || device >= count)
            return NCCL_REFUSE("ncclCommInitAll: there is no GPU %d: this process sees %d", device,
                               count);
    }
    return nccl_from_rlx(rlxGetUniqueId((rlxUniqueId *)id));
}

NCCL_EXPORT(ncclResult_t, ncclCommInitAll, ncclComm_t *comms, int nranks, const int *devices)
{
    ncclUniqueId id;
    NCCL_TRY(nccl_group_note(prepare_all(comms, nranks, devices, &id)));
    NCCL_TRY(nccl_group_start());
    for (int rank = 0; rank < nranks; rank++)
        join(__func__, &comms[rank],
             (joining){nranks, rank, 1, &id, NULL, devices ? &devices[rank] : &rank});
    const ncclResult_t result = nccl_group_end();
    for (int rank = 0; result != ncclSuccess && result != ncclInProgress && rank < nranks; rank++) {
        if (comms[rank] && nccl_comm_claim(comms[rank]))
            nccl_comm_drop(comms[rank]);
        comms[rank] = NULL;
    }
    return result;
}

static ncclResult_t prepare_child(nccl_step_kind kind, const char *function, ncclComm_t parent,
                                  ncclComm_t *out, const ncclConfig_t *config, nccl_step **step)
{
    NCCL_TRY(clear(function, out));
    NCCL_TRY(nccl_step_new(kind, parent, function, NCCL_NEEDS_IDLE, step));
    return nccl_settings_inherit(&(*step)->settings, function, config, parent->blocking);
}

NCCL_EXPORT(ncclResult_t, ncclCommSplit, ncclComm_t comm, int color, int key, ncclComm_t *newcomm,
            ncclConfig_t *config)
{
    nccl_step *s = NULL;
    ncclResult_t result = prepare_child(NCCL_SPLIT, __func__, comm, newcomm, config, &s);
    if (result == ncclSuccess) {
        s->color = color;
        s->key = key;
        if (color != NCCL_SPLIT_NOCOLOR)
            result = hand_out(s, newcomm);
    }
    return submit(s, result, newcomm);
}

static ncclResult_t prepare_shrink(nccl_step *s, const int *ranks, int count, int flags,
                                   ncclComm_t *out)
{
    if (flags != NCCL_SHRINK_DEFAULT && flags != NCCL_SHRINK_ABORT)
        return NCCL_REFUSE("ncclCommShrink: unknown flags %d", flags);
    if (count < 0 || (count > 0 && !ranks))
        return NCCL_REFUSE("ncclCommShrink: the count of ranks to exclude is %d%s", count,
                           count < 0 ? "" : ", but their list is NULL");
    s->flags = flags == NCCL_SHRINK_ABORT ? RLX_SHRINK_ABORT : RLX_SHRINK_DEFAULT;
    NCCL_TRY(copy_items(s, ranks, count, sizeof *ranks));
    return hand_out(s, out);
}

NCCL_EXPORT(ncclResult_t, ncclCommShrink, ncclComm_t comm, int *excluded, int count,
            ncclComm_t *newcomm, ncclConfig_t *config, int flags)
{
    nccl_step *s = NULL;
    ncclResult_t result = prepare_child(NCCL_SHRINK, __func__, comm, newcomm, config, &s);
    if (result == ncclSuccess)
        result = prepare_shrink(s, excluded, count, flags, newcomm);
    return submit(s, result, newcomm);
}

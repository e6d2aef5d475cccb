/* The counters of <rlx/info.h>. */
#include "base/sized.h"
#include "host/api/comm.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The caller frees `*by_rank`, whatever the result. */
static rlxResult_t read_all(rlxComm_t comm, rlxMemKind_t kind, rlx_traffic **by_rank)
{
    *by_rank = calloc(comm->core.team.nranks, sizeof **by_rank);
    if (!*by_rank)
        return RLX_NO_MEMORY("counters");
    if (kind == rlxMemDevice)
        return rlx_gpu_read_traffic(comm->gpu, *by_rank);
    rlx_engine_read_traffic(&comm->engine, *by_rank);
    return rlxSuccess;
}

static rlxResult_t get(const char *function, rlxComm_t comm, int peer, rlxMemKind_t kind,
                       rlxTraffic_t *traffic)
{
    RLX_TRY(RLX_SIZED_CHECK(function, traffic));
    RLX_TRY(rlx_comm_check_peer(comm, function, peer));
    RLX_TRY(rlx_comm_check_memory(comm, function, kind));

    rlx_traffic *by_rank;
    const rlxResult_t result = read_all(comm, kind, &by_rank);
    if (result == rlxSuccess) {
        const rlx_traffic *t = &by_rank[peer];
        const rlxTraffic_t own = {
            sizeof own,    t->link ? t->link : "self", t->bytes_sent,     t->bytes_received,
            t->slots_sent, t->slots_received,          t->seconds_waited, t->bytes_staged};
        rlx_sized_copy(traffic, &own);
    }
    free(by_rank);
    return result;
}

static rlxResult_t write_rows(FILE *table, rlxComm_t comm, rlxMemKind_t kind)
{
    rlx_traffic *by_rank;
    const rlxResult_t result = read_all(comm, kind, &by_rank);
    for (int peer = 0; result == rlxSuccess && peer < comm->core.team.nranks; peer++) {
        const rlx_traffic *t = &by_rank[peer];
        if (t->link && (t->slots_sent || t->slots_received || t->seconds_waited > 0))
            fprintf(table, "%6d %6d %-6s %15llu %15llu %12llu %12llu %10.3f  %s\n",
                    comm->core.team.rank, peer, kind == rlxMemHost ? "host" : "device",
                    (unsigned long long)t->bytes_sent, (unsigned long long)t->bytes_received,
                    (unsigned long long)t->slots_sent, (unsigned long long)t->slots_received,
                    t->seconds_waited, t->link);
    }
    free(by_rank);
    return result;
}

/* The caller frees `*text`, whatever the result. */
static rlxResult_t make_table(rlxComm_t comm, char **text, size_t *length)
{
    FILE *table = open_memstream(text, length);
    if (!table)
        return RLX_NO_MEMORY("a table of counters");
    fprintf(table, "%6s %6s %-6s %15s %15s %12s %12s %10s  %s\n", "rank", "peer", "memory",
            "bytes_sent", "bytes_received", "slots_sent", "slots_recvd", "waited_s", "link");
    rlxResult_t result = write_rows(table, comm, rlxMemHost);
    if (result == rlxSuccess && comm->gpu)
        result = write_rows(table, comm, rlxMemDevice);
    const bool incomplete = ferror(table);
    return fclose(table) != 0 || incomplete ? RLX_NO_MEMORY("a table of counters") : result;
}

static rlxResult_t print(rlxComm_t comm, char *buffer, size_t capacity, size_t *needed)
{
    char *text = NULL;
    size_t length = 0;
    const rlxResult_t result = make_table(comm, &text, &length);
    if (result == rlxSuccess && !buffer && !needed)
        fputs(text, stderr); /* one call, so that the ranks' tables do not mix */
    if (result == rlxSuccess && buffer && capacity)
        snprintf(buffer, rlx_min(capacity, length + 1), "%s", text);
    if (result == rlxSuccess && needed)
        *needed = length + 1;
    free(text);
    return result;
}

rlxResult_t rlxCommGetTraffic(rlxComm_t comm, int peer, rlxMemKind_t kind, rlxTraffic_t *traffic)
{
    RLX_TRY(rlx_check_not_in_callback(__func__));
    RLX_ENTER(comm);
    return get(__func__, comm, peer, kind, traffic);
}

rlxResult_t rlxCommPrintTraffic(rlxComm_t comm, char *buffer, size_t capacity, size_t *needed)
{
    RLX_TRY(rlx_check_not_in_callback(__func__));
    RLX_ENTER(comm);
    return print(comm, buffer, capacity, needed);
}

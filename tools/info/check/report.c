#include "check.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What a rank tells rank 0, beside the text of its links. */
typedef struct {
    char host[64];
    char no_ucx[256]; /* why, if it has a link over TCP and cannot load UCX */
    size_t text_bytes;
    int device;
    int leader;                /* the lowest rank on its node */
    int pinned_peer, tcp_peer; /* one with such a link, or -1 */
    bool p2p_disabled, tcp_forced;
} rank_info;

static const char *advice(const rlxErrorDetails_t *error)
{
    if (error->result == rlxMismatch)
        return "give every rank the same rlx and the same RLX_* settings; Open MPI's mpirun passes "
               "a variable to other nodes only with -x NAME.";
    if (error->result == rlxTimeout || error->kind == rlxErrorNetwork)
        return "see that every rank has started, that RLX_SOCKET_IFNAME names an interface by "
               "which "
               "all nodes reach each other, and that no firewall blocks its TCP ports. With UCX, "
               "also try UCX_NET_DEVICES, or RLX_NET=tcp.";
    if (error->result == rlxRemoteError)
        return "the cause is on another rank; see its message, or whether it was killed.";
    if (error->result == rlxUnhandledCudaError)
        return "see that nvidia-smi works there and that the GPU has memory free. RLX_DEVICE=none "
               "checks host links alone.";
    if (error->result == rlxSystemError)
        return "see the limits on open files and memory there (ulimit -a), if the message names no "
               "setting. RLX_DEBUG=info shows how far it got.";
    return "do as the message says; rlx-info without --check lists the settings.";
}

void check_explain(rlxComm_t comm, const char *format, ...)
{
    rlxErrorDetails_t error = {.size = sizeof error};
    char action[160], host[64] = "";
    va_list args;

    va_start(args, format);
    vsnprintf(action, sizeof action, format, args);
    va_end(args);
    gethostname(host, sizeof host - 1);
    rlxGetLastErrorDetails(comm, &error);
    fprintf(stderr, "rlx-info: %s failed on %s: %s\n  To fix: %s\n", action, host,
            rlxGetLastError(comm), advice(&error));
}

static bool setting_has(const char *name, const char *word)
{
    const char *value = getenv(name);
    return value && strcasestr(value, word);
}

static bool is_on(const char *name)
{
    return setting_has(name, "1") || setting_has(name, "true") || setting_has(name, "yes") ||
           setting_has(name, "on");
}

static void record_link(rank_info *mine, int peer, const char *link)
{
    if (strcmp(link, "shared memory") == 0 && peer < mine->leader)
        mine->leader = peer;
    if (strcmp(link, "pinned host memory") == 0 && mine->pinned_peer < 0)
        mine->pinned_peer = peer;
    if (strcmp(link, "tcp") == 0 && mine->tcp_peer < 0)
        mine->tcp_peer = peer;
}

/* Writes a line for each run of peers whose links are alike. */
static void write_runs(FILE *text, const check *c, rlxMemKind_t kind, const char **links)
{
    const bool *wrong = c->wrong[kind];
    for (int first = 0, last; first < c->nranks; first = last + 1) {
        char peers[32];
        for (last = first; last + 1 < c->nranks; last++)
            if (strcmp(links[last + 1], links[first]) != 0 || wrong[last + 1] != wrong[first])
                break;
        snprintf(peers, sizeof peers, first == last ? "rank %d" : "ranks %d-%d", first, last);
        if (first != c->rank)
            fprintf(text, "  %-7s %-16s %s%s\n", kind == rlxMemHost ? "host" : "device", peers,
                    links[first], wrong[first] ? ": WRONG DATA" : "");
    }
}

static rlxResult_t describe_links(FILE *text, const check *c, rlxMemKind_t kind, rank_info *mine)
{
    const char **links = allocate(c->nranks, sizeof *links);
    rlxResult_t result = rlxSuccess;

    for (int peer = 0; peer < c->nranks && result == rlxSuccess; peer++) {
        rlxTraffic_t traffic = {.size = sizeof traffic, .link = ""};
        result = rlxCommGetTraffic(c->comm, peer, kind, &traffic);
        links[peer] = traffic.link;
        record_link(mine, peer, traffic.link);
    }
    if (result == rlxSuccess)
        write_runs(text, c, kind, links);
    free(links);
    return result;
}

static rlxResult_t describe(const check *c, rank_info *mine, char **text)
{
    const char *version;
    FILE *stream = open_memstream(text, &mine->text_bytes);
    rlxResult_t result = rlxSuccess;

    if (!stream)
        return rlxSetLastError(rlxSystemError, "out of memory");
    gethostname(mine->host, sizeof mine->host - 1);
    fprintf(stream, "rank %d on %s", c->rank, mine->host);
    fprintf(stream, c->device == RLX_DEVICE_NONE ? "\n" : ", GPU %d\n", c->device);
    for (int kind = 0; kind < c->kinds && result == rlxSuccess; kind++)
        result = describe_links(stream, c, kind, mine);
    if (result == rlxSuccess)
        result = check_paths(c, mine->leader, stream);
    if (fclose(stream) != 0)
        return rlxSetLastError(rlxSystemError, "out of memory");
    if (result == rlxSuccess && mine->tcp_peer >= 0 && rlxGetUcxVersion(&version) == rlxSuccess &&
        !*version)
        snprintf(mine->no_ucx, sizeof mine->no_ucx, "%s", rlxGetLastError(NULL));
    return result;
}

static void advise_on_gpus(const rank_info *infos, int n)
{
    int with = -1, without = -1, pinned = -1, disabled = -1;
    for (int rank = n - 1; rank >= 0; rank--) {
        *(infos[rank].device == RLX_DEVICE_NONE ? &without : &with) = rank;
        pinned = infos[rank].pinned_peer >= 0 ? rank : pinned;
        disabled = infos[rank].pinned_peer >= 0 && infos[rank].p2p_disabled ? rank : disabled;
    }
    if (with >= 0 && without >= 0)
        printf("Unchecked: device links, as rank %d has a GPU and rank %d has none.\n"
               "  To fix: rlx-info on %s says why; see also RLX_DEVICE and CUDA_VISIBLE_DEVICES.\n",
               with, without, infos[without].host);
    if (pinned < 0)
        return;
    printf("Slow: rank %d and rank %d pass GPU data through pinned host memory.\n", pinned,
           infos[pinned].pinned_peer);
    if (disabled >= 0)
        printf("  To fix: unset RLX_P2P_DISABLE, which rank %d has.\n", disabled);
    else
        printf("  To fix: their GPUs have no peer access that works. See nvidia-smi topo -p2p r, "
               "turn off PCIe ACS and the IOMMU, and let a container see all the node's GPUs.\n");
}

static void print_option(const char *name, const char *why_not)
{
    printf("%s: %s%s\n", name, why_not ? "off, as " : "on, and its test at init passed",
           why_not ? why_not : "");
}

static void print_gpu_paths(rlxComm_t comm)
{
    rlxGpuPaths_t paths = {.size = sizeof paths};
    if (rlxCommGetGpuPaths(comm, &paths) != rlxSuccess)
        return;
    printf("Slowest link between a node's GPUs: %s; between neighbours in the ring: %s\n",
           paths.slowestLink, paths.ringLink);
    print_option("Multicast", paths.withoutMulticast);
    print_option("GPUDirect RDMA", paths.withoutGpuDirect);
}

static void advise_on_tcp(const rank_info *infos, int n)
{
    int rank = 0;
    if (infos->tcp_peer < 0)
        return;
    printf("Slow: rank 0 and rank %d talk over TCP, which makes no use of RDMA.\n",
           infos->tcp_peer);
    while (rank < n && !*infos[rank].no_ucx)
        rank++;
    if (infos->tcp_forced)
        printf("  To fix: unset RLX_NET, if the nodes have InfiniBand or RoCE.\n");
    if (rank < n)
        printf("  To fix: rank %d on %s cannot use UCX: %s\n", rank, infos[rank].host,
               infos[rank].no_ucx);
    else if (!infos->tcp_forced)
        printf(
            "  To fix: if the nodes have InfiniBand or RoCE, see that each has a port that is up "
            "(ibv_devinfo).\n");
}

static void advise_on_nodes(const rank_info *infos, int n)
{
    for (int a = 0; a < n; a++) {
        for (int b = a + 1; infos[a].leader == a && b < n; b++) {
            if (infos[b].leader != b || strcmp(infos[a].host, infos[b].host) != 0)
                continue;
            printf("Slow: rank %d and rank %d are both on %s, but count as two nodes.\n"
                   "  To fix: if that is one machine, give them one RLX_HOSTID or none, and one "
                   "network namespace.\n",
                   a, b, infos[a].host);
            return;
        }
    }
}

static rlxResult_t print_all(const check *c, const rank_info *mine, const char *text,
                             rank_info *infos)
{
    size_t *counts = allocate(c->nranks, sizeof *counts), total = 0;
    rlxResult_t result =
        rlxGather(mine, infos, sizeof *mine, rlxUint8, 0, c->comm, RLX_STREAM_HOST);

    for (int rank = 0; result == rlxSuccess && c->rank == 0 && rank < c->nranks; rank++)
        total += counts[rank] = infos[rank].text_bytes;
    char *all = allocate(total + 1, 1);
    if (result == rlxSuccess)
        result = rlxGatherv(text, mine->text_bytes, all, counts, NULL, rlxUint8, 0, c->comm,
                            RLX_STREAM_HOST);
    if (result == rlxSuccess && c->rank == 0) {
        printf("%s\n", all);
        if (c->kinds > 1)
            print_gpu_paths(c->comm);
        advise_on_gpus(infos, c->nranks);
        advise_on_tcp(infos, c->nranks);
        advise_on_nodes(infos, c->nranks);
    }
    free(all);
    free(counts);
    return result;
}

rlxResult_t check_report(const check *c)
{
    rank_info mine, *infos = allocate(c->rank == 0 ? c->nranks : 1, sizeof *infos);
    char *text = NULL;

    memset(&mine, 0, sizeof mine); /* its padding is sent too */
    mine.device = c->device;
    mine.leader = c->rank;
    mine.pinned_peer = mine.tcp_peer = -1;
    mine.p2p_disabled = is_on("RLX_P2P_DISABLE");
    mine.tcp_forced = setting_has("RLX_NET", "tcp");

    rlxResult_t result = describe(c, &mine, &text);
    if (result == rlxSuccess)
        result = print_all(c, &mine, text, infos);
    free(text);
    free(infos);
    return result;
}

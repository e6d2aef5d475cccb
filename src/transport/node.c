#include "transport/node.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    uint64_t node, process;
    uint64_t has_gpu;
    char host[64];
    cpu_set_t cores;
    rlx_shared_settings settings;
} card;

static rlxResult_t read_cards(rlx_node *node, const card *cards)
{
    cpu_set_t cores;
    CPU_ZERO(&cores);
    node->all_have_gpus = true;
    for (int rank = 0; rank < node->nranks; rank++) {
        const card *c = &cards[rank];
        RLX_TRY(rlx_settings_compare(&cards->settings, 0, &c->settings, rank));
        if (c->node != cards->node)
            return RLX_FAIL(rlxUnsupported,
                            "rank 0 (on %.63s) and rank %d (on %.63s) cannot share memory, and rlx "
                            "has no network transport: run all ranks on one node, in one network "
                            "namespace, with one RLX_HOSTID",
                            cards->host, rank, c->host);
        node->same_process[rank] = c->process == cards[node->rank].process;
        node->has_housemates |= node->same_process[rank] && rank != node->rank;
        node->all_have_gpus &= c->has_gpu != 0;
        CPU_OR(&cores, &cores, &c->cores);
    }
    /* A machine with more cores than a cpu_set_t has shows none. */
    node->crowding = CPU_COUNT(&cores) ? (int)rlx_div_up(node->nranks, CPU_COUNT(&cores)) : 1;
    return rlxSuccess;
}

rlxResult_t rlx_node_open(rlx_node *node, rlx_bootstrap *b, const rlx_settings *settings,
                          bool has_gpu)
{
    card mine = {.node = rlx_node_key(settings),
                 .process = rlx_process_token(),
                 .has_gpu = has_gpu},
         *cards;
    gethostname(mine.host, sizeof mine.host - 1);
    sched_getaffinity(0, sizeof mine.cores, &mine.cores);
    rlx_settings_share(settings, &mine.settings);

    *node = (rlx_node){
        .rank = b->rank, .nranks = b->nranks, .same_process = calloc(b->nranks, sizeof(bool))};
    RLX_TRY(rlx_bootstrap_agree(
        b, "init", node->same_process ? rlxSuccess : RLX_NO_MEMORY("the list of ranks")));
    RLX_TRY(rlx_bootstrap_allgather(b, &mine, sizeof mine, &cards));
    const rlxResult_t result = read_cards(node, cards);
    free(cards);
    RLX_TRY(result);

    const size_t bytes = sizeof(rlx_board) + node->nranks * sizeof(rlx_seat);
    RLX_TRY(rlx_segment_share(b, "rlx-board", rlx_round_up(bytes, sysconf(_SC_PAGESIZE)),
                              &node->segment));
    node->board = (rlx_board *)node->segment->base;
    return rlxSuccess;
}

void rlx_node_close(rlx_node *node)
{
    rlx_segment_release(node->segment);
    free(node->same_process);
    *node = (rlx_node){0};
}

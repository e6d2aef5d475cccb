/* Reads the counters that kernels keep in their tables of links. */
#include "host/gpu/path.h"

static void add_channel_traffic(rlx_gpu_path *gpu, const rlx_gpu_link *table, rlx_traffic *by_rank)
{
    const rlx_node *node = &gpu->core->node;
    const size_t count = (size_t)gpu->core->team.nranks * RLX_LINK_CLASSES;
    for (size_t i = 0; i < count; i++) {
        const int rank = (int)(i / RLX_LINK_CLASSES),
                  local_rank = rlx_layout_local(&gpu->core->team.layout, rank);
        rlx_traffic *t = &by_rank[rank];
        t->seconds_waited += 1e-9 * (double)table[i].waited_ns;
        if (rank == gpu->core->team.rank || rlx_team_is_remote(&gpu->core->team, rank))
            continue;
        t->link = rlx_gpu_link_kind(&gpu->peers, local_rank);
        t->bytes_received += table[i].bytes;
        t->bytes_sent += table[count + i].bytes;
        if (!gpu->peers.mappable[local_rank])
            t->bytes_staged = t->bytes_sent + t->bytes_received;
        t->slots_received += table[i].next - rlx_first_slot(local_rank, node->local_rank);
        t->slots_sent += table[count + i].next - rlx_first_slot(node->local_rank, local_rank);
    }
}

static rlxResult_t add_clique_traffic(rlx_gpu_path *gpu, rlx_traffic *by_rank)
{
    rlx_runner *runner = &gpu->runner;
    rlx_channel state;
    RLX_TRY(rlx_runner_read(runner, &state, runner->me.channels, sizeof state));
    for (int rank = 0; runner->clique.inboxes && rank < gpu->core->team.nranks; rank++) {
        const rlx_clique_traffic each_way =
            rank == gpu->core->team.rank ? (rlx_clique_traffic){0} : state.traffic[rank];
        by_rank[rank].bytes_sent += each_way.bytes;
        by_rank[rank].bytes_received += each_way.bytes;
        by_rank[rank].slots_sent += each_way.slices;
        by_rank[rank].slots_received += each_way.slices;
    }
    return rlxSuccess;
}

static rlxResult_t read_link_tables(rlx_gpu_path *gpu, rlx_traffic *by_rank)
{
    rlx_gpu_link *table = rlx_gpu_new_link_table(gpu);
    rlxResult_t result = table ? rlxSuccess : RLX_NO_MEMORY("GPU links");
    for (unsigned i = 0; result == rlxSuccess && i < gpu->links.geometry.channels; i++)
        if ((result = rlx_runner_get_links(&gpu->runner, i, table)) == rlxSuccess)
            add_channel_traffic(gpu, table, by_rank);
    free(table);
    return result == rlxSuccess ? add_clique_traffic(gpu, by_rank) : result;
}

rlxResult_t rlx_gpu_read_traffic(rlx_gpu_path *gpu, rlx_traffic *by_rank)
{
    RLX_TRY(rlx_gpu_wait_for_kernels(gpu));
    RLX_TRY(rlx_driver_begin_setup(gpu->core->binding.context));
    RLX_TRY(rlx_driver_end_setup(read_link_tables(gpu, by_rank)));
    rlx_proxy_add_traffic(&gpu->proxy, by_rank);
    return rlxSuccess;
}

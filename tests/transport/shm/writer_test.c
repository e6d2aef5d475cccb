/* The way in which a slice crosses is chosen by timing and by the size of the cache, so only a test
 * from inside can be sure to meet each. */
#include "host/api/comm.h"
#include "support/runner.h"

#include <stdio.h>

enum { RANKS = 3, COUNT = 300003 };

static float sent[RANKS][COUNT], received[RANKS][COUNT];

enum { TO_SLOTS = 1, TO_OUTPUT = 2 };

static void force_streaming(rlxComm_t comm, int where)
{
    comm->engine.executor.cache_bytes = where & TO_OUTPUT ? 0 : UINT64_MAX;
    for (int i = 0; where & TO_SLOTS && i < RANKS * RLX_LINK_CLASSES; i++) {
        rlx_writer *writer = &comm->engine.executor.links.out[i].writer;
        writer->votes_for_streaming = writer->votes_against_swapping = INT8_MAX;
    }
}

static int count_wrong(const char *algorithm, int where, rlxComm_t *comms)
{
    rlxConfig_t config = RLX_CONFIG_INITIALIZER;
    rlxUniqueId id;
    int wrong = rlxGetUniqueId(&id) != rlxSuccess;
    config.algo = algorithm;
    config.device = RLX_DEVICE_NONE;
    config.zeroCopy = 0;

    rlxGroupStart();
    for (int rank = 0; rank < RANKS; rank++)
        rlxCommInitRankConfig(&comms[rank], RANKS, id, rank, &config);
    if (rlxGroupEnd() != rlxSuccess)
        return 1;

    rlxGroupStart();
    for (int rank = 0; rank < RANKS; rank++) {
        for (int i = 0; i < COUNT; i++) {
            sent[rank][i] = (float)(i << rank);
            received[rank][i] = -1;
        }
        force_streaming(comms[rank], where);
        rlxAllReduce(&sent[rank][1], &received[rank][1], COUNT - 2, rlxFloat, rlxSum, comms[rank],
                     RLX_STREAM_HOST);
    }
    wrong += rlxGroupEnd() != rlxSuccess;

    for (int rank = 0; rank < RANKS; rank++) {
        for (int i = 0; i < COUNT; i++)
            wrong += received[rank][i] != (i == 0 || i == COUNT - 1 ? -1.0F : (float)(7 * i));
        rlxCommDestroy(comms[rank]);
    }
    return wrong;
}

TEST(streaming_stores_give_every_algorithm_its_result)
{
    rlxComm_t comms[RANKS];
    const char *algorithm;
    int index = 0;
    for (; (algorithm = rlxGetAlgorithmName(rlxCollAllReduce, index)); index++) {
        puts(algorithm);
        for (int where = TO_SLOTS; where <= (TO_SLOTS | TO_OUTPUT); where++)
            CHECK(count_wrong(algorithm, where, comms) == 0);
    }
    CHECK(index > 0);
}

/* What a link settles on if each way costs so much to write and to read. */
static rlx_way settle(const float *writes, const float *reads, rlx_slice_options options)
{
    rlx_writer writer = RLX_NEW_WRITER;
    rlx_read_costs costs;
    for (int way = 0; way < RLX_WAYS; way++) {
        writer.write_costs[way] = writes[way];
        costs.by_way[way] = reads[way];
    }
    options.may_be_timed = true;
    for (int i = 0; i < 900; i++)
        rlx_writer_choose(&writer, options, &costs);
    CHECK(!writer.is_timed);
    return writer.way;
}

TEST(a_link_takes_the_way_that_costs_both_ends_least)
{
    const float chiplets[] = {5, 1.5F, 0.8F, 0}, one_cache[] = {1, 2, 2, 0};
    const float fresh[] = {3, 2.5F, 3, 3}, unchanged[] = {3, 2.5F, 3, 0.4F};
    const float sockets[] = {6, 2.5F, 6, 6};
    const rlx_slice_options slots = {0}, swaps = {.can_swap = true},
                            refs = {.can_swap = true, .can_refer = true};

    CHECK(settle(chiplets, (float[]){1, 3, 1, 1}, slots) == RLX_WAY_CACHED);
    CHECK(settle(chiplets, fresh, swaps) == RLX_WAY_SWAPPED);
    CHECK(settle(chiplets, fresh, slots) == RLX_WAY_STREAMED);
    CHECK(settle(chiplets, sockets, swaps) == RLX_WAY_STREAMED);
    CHECK(settle(one_cache, fresh, swaps) == RLX_WAY_CACHED);

    CHECK(settle(chiplets, unchanged, refs) == RLX_WAY_BY_REF);
    CHECK(settle(chiplets, fresh, refs) == RLX_WAY_SWAPPED);
    CHECK(settle(one_cache, fresh, refs) == RLX_WAY_BY_REF);

    const float cold_slots[] = {3, 2.5F, 0.8F, 0}, near[] = {1, 2.5F, 1, 1};
    const rlx_slice_options direct = {
        .can_swap = true, .can_refer = true, .saves_two_copies = true};
    CHECK(settle(cold_slots, fresh, direct) == RLX_WAY_SWAPPED);
    CHECK(settle(cold_slots, near, direct) == RLX_WAY_BY_REF);
}

/* Sends known data over every link of one side, then reduces over all of them. */
#include "check.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

/* In words: one that goes in a GPU's packets, and one that takes several slots on any link. */
enum { SMALL = 251, LARGE = 150001 };
static const size_t counts[] = {SMALL, LARGE};

typedef struct {
    check *check;
    rlxMemKind_t kind;
    rlxStream_t stream;
    uint32_t *words;  /* on the host: LARGE to send, then LARGE to receive */
    uint32_t *memory; /* what the calls are given: `words`, or their copy on the GPU */
} side;

static const char *name_of(const side *s) { return s->kind == rlxMemHost ? "host" : "device"; }

/* Linear in `from`, so that the sum over all ranks has a closed form. */
static uint32_t word(uint32_t from, uint32_t to, size_t index)
{
    const uint32_t mixed = ((uint32_t)index + 1) * 0x9e3779b1U + to * 0x85ebca6bU;
    return from * ((mixed ^ mixed >> 15) | 1);
}

/* What is to be received starts as its opposite, so that a missing word shows. */
static rlxResult_t load(side *s, size_t count, uint32_t to, uint32_t from, uint32_t as)
{
    for (size_t i = 0; i < count; i++) {
        s->words[i] = word(s->check->rank + 1, to, i);
        s->words[count + i] = ~word(from, as, i);
    }
    if (s->kind == rlxMemHost)
        return rlxSuccess;
    return gpu_upload(s->memory, s->words, 2 * count * sizeof *s->words, s->stream);
}

static rlxResult_t count_wrong(side *s, size_t count, uint32_t from, uint32_t as, size_t *wrong)
{
    uint32_t *got = s->words + count;
    rlxResult_t result = rlxSuccess, later = rlxSuccess;

    if (s->kind == rlxMemDevice)
        result = gpu_download(got, s->memory + count, count * sizeof *got, s->stream);
    if (result == rlxSuccess && s->kind == rlxMemDevice)
        result = rlxCommGetAsyncError(s->check->comm, &later);
    for (size_t i = 0; i < count; i++)
        *wrong += got[i] != word(from, as, i);
    return result != rlxSuccess ? result : later;
}

static void report_damage(side *s, const char *what, size_t wrong, size_t count)
{
    s->check->failed = true;
    fprintf(stderr,
            "rlx-info: rank %d: %zu of %zu words were wrong in %s, on %s memory\n"
            "  To fix: %s\n",
            s->check->rank, wrong, count, what, name_of(s),
            s->kind == rlxMemDevice
                ? "if RLX_P2P_DISABLE=1 cures it, peer access is broken: turn off PCIe ACS and the "
                  "IOMMU. Between nodes, try RLX_NET=tcp."
                : "between nodes, try RLX_NET=tcp. Inside one, test the machine's memory.");
}

static rlxResult_t swap(side *s, size_t count, int to, int from)
{
    rlxComm_t comm = s->check->comm;
    const rlxResult_t result = rlxGroupStart();

    if (result != rlxSuccess)
        return result;
    /* The group's end reports a call that was refused. */
    rlxSend(s->memory, count, rlxUint32, to, comm, s->stream);
    rlxRecv(s->memory + count, count, rlxUint32, from, comm, s->stream);
    return rlxGroupEnd();
}

static rlxResult_t try_distance(side *s, int distance, size_t count)
{
    check *c = s->check;
    const int to = (c->rank + distance) % c->nranks,
              from = (c->rank + c->nranks - distance) % c->nranks;
    size_t wrong = 0;
    char what[64];

    rlxResult_t result = load(s, count, to, from + 1, c->rank);
    if (result == rlxSuccess)
        result = swap(s, count, to, from);
    if (result == rlxSuccess)
        result = count_wrong(s, count, from + 1, c->rank, &wrong);
    if (result != rlxSuccess) {
        check_explain(c->comm,
                      "rank %d: sending to rank %d and receiving from rank %d, on %s memory,",
                      c->rank, to, from, name_of(s));
    } else if (wrong) {
        c->wrong[s->kind][from] = true;
        snprintf(what, sizeof what, "a message from rank %d", from);
        report_damage(s, what, wrong, count);
    }
    return result;
}

static rlxResult_t try_all_reduce(side *s, size_t count)
{
    check *c = s->check;
    const uint32_t n = c->nranks, sum = n * (n + 1) / 2;
    size_t wrong = 0;

    rlxResult_t result = load(s, count, n, sum, n);
    if (result == rlxSuccess)
        result = rlxAllReduce(s->memory, s->memory + count, count, rlxUint32, rlxSum, c->comm,
                              s->stream);
    if (result == rlxSuccess)
        result = count_wrong(s, count, sum, n, &wrong);
    if (result != rlxSuccess)
        check_explain(c->comm, "rank %d: an all-reduce on %s memory", c->rank, name_of(s));
    else if (wrong)
        report_damage(s, "an all-reduce", wrong, count);
    return result;
}

static rlxResult_t try_all(side *s)
{
    rlxResult_t result = rlxSuccess;
    for (size_t i = 0; i < sizeof counts / sizeof *counts && result == rlxSuccess; i++) {
        for (int distance = 1; distance < s->check->nranks && result == rlxSuccess; distance++)
            result = try_distance(s, distance, counts[i]);
        if (result == rlxSuccess)
            result = try_all_reduce(s, counts[i]);
    }
    return result;
}

static rlxResult_t try_on_gpu(side *s)
{
    void *memory = NULL;
    s->stream = NULL;
    rlxResult_t result =
        gpu_open(s->check->device, sizeof *s->words * 2 * LARGE, &memory, &s->stream);

    s->memory = memory;
    if (result == rlxSuccess)
        result = try_all(s);
    else
        check_explain(NULL, "rank %d: using GPU %d", s->check->rank, s->check->device);
    gpu_close(memory, s->stream);
    return result;
}

rlxResult_t check_links(check *c, rlxMemKind_t kind)
{
    uint32_t *words = allocate(LARGE, 2 * sizeof *words);
    side s = {c, kind, RLX_STREAM_HOST, words, words};
    const rlxResult_t result = kind == rlxMemHost ? try_all(&s) : try_on_gpu(&s);
    free(words);
    return result;
}

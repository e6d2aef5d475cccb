/* NCCL_ALGO has RLX_ALGO's form, but other names: "Ring,NVLS;allreduce:^Tree". */
#include "settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* The first stands for all of them. */
static const char *const collectives[] = {"",          "broadcast",     "reduce",
                                          "allgather", "reducescatter", "allreduce"};

/* Those without a counterpart need a switch that reduces, and are passed over. */
static const struct {
    const char *theirs, *own;
} algorithms[] = {{"Ring", "ring"},        {"Tree", "tree"},       {"PAT", "halving"},
                  {"CollnetDirect", NULL}, {"CollnetChain", NULL}, {"NVLS", NULL},
                  {"NVLSTree", NULL}};

typedef struct {
    bool given, avoids;
    unsigned listed; /* a bit for each algorithm that has a counterpart */
} entry;

static ncclResult_t read_list(char *list, entry *e)
{
    char *rest;
    *e = (entry){.given = true, .avoids = *list == '^'};
    for (char *name = strtok_r(list + e->avoids, ", ", &rest); name;
         name = strtok_r(NULL, ", ", &rest)) {
        size_t i = 0;
        while (i < COUNT_OF(algorithms) && strcasecmp(name, algorithms[i].theirs) != 0)
            i++;
        if (i == COUNT_OF(algorithms))
            return NCCL_FAIL(ncclInvalidUsage,
                             "NCCL_ALGO has \"%.64s\", but takes Ring, Tree, PAT, CollnetDirect, "
                             "CollnetChain, NVLS or NVLSTree; RLX_ALGO takes rlx's own algorithms",
                             name);
        e->listed |= algorithms[i].own ? 1u << i : 0;
    }
    return ncclSuccess;
}

static ncclResult_t read_entries(char *text, entry *entries)
{
    char *rest;
    bool first = true;
    for (char *list = strtok_r(text, ";", &rest); list; list = strtok_r(NULL, ";", &rest)) {
        const char *prefix = strchr(list, ':') ? strsep(&list, ":") : "";
        size_t i = first ? 0 : 1;
        while (i < COUNT_OF(collectives) && strcasecmp(prefix, collectives[i]) != 0)
            i++;
        if (i == COUNT_OF(collectives))
            return NCCL_FAIL(ncclInvalidUsage,
                             "NCCL_ALGO has an entry for \"%.64s\", but each after the first needs "
                             "broadcast, reduce, allgather, reducescatter or allreduce and a colon",
                             prefix);
        NCCL_TRY(read_list(list, &entries[i]));
        first = false;
    }
    return ncclSuccess;
}

static void append(char *out, size_t room, const char *before, const char *word)
{
    const size_t used = strlen(out);
    snprintf(out + used, room - used, "%s%s", before, word);
}

static void write_list(const entry *e, char *out, size_t room)
{
    const char *before = e->avoids ? "^" : "";
    if (!e->listed)
        append(out, room, "", "auto");
    for (size_t i = 0; i < COUNT_OF(algorithms); i++) {
        if (e->listed >> i & 1 && algorithms[i].own) {
            append(out, room, before, algorithms[i].own);
            before = ",";
        }
    }
}

ncclResult_t nccl_translate_algo(const char *text, char *out, size_t room)
{
    entry entries[COUNT_OF(collectives)] = {0};
    char *copy = strdup(text);
    const ncclResult_t result = copy ? read_entries(copy, entries)
                                     : NCCL_FAIL(ncclSystemError, "out of memory for NCCL_ALGO");
    free(copy);
    NCCL_TRY(result);

    *out = '\0';
    write_list(entries, out, room);
    for (size_t i = 1; i < COUNT_OF(collectives); i++) {
        if (entries[i].given) {
            append(out, room, ";", collectives[i]);
            append(out, room, "", ":");
            write_list(&entries[i], out, room);
        }
    }
    return ncclSuccess;
}

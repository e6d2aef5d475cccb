/* The flags that these programs take. The harness reads their values. */
#include "bench.h"

#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void print_help(const perf_program *p)
{
    printf("Usage: [mpirun -np N] %s [flags]\n\nTimes and checks %s.\n\n",
           program_invocation_short_name, p->about);
    printf("  -b, --minbytes SIZE        first size, such as 8, 4K or 64M: %s\n"
           "  -e, --maxbytes SIZE        last size\n"
           "  -f, --stepfactor N         multiply by this between sizes\n"
           "  -m, --agg_iters N          %s\n"
           "  -n, --iters N              iterations in a turn (enough to last 5 ms)\n"
           "  -w, --warmup_iters N       untimed iterations before the first turn (5)\n"
           "      --mem KIND             %s\n"
           "      --ranks N              start N processes here, without MPI\n"
           "      --net NAME             what carries data between nodes: tcp, ucx, ofi or mpi\n"
           "      --compare mpi          time MPI's windows too, and print the ratio\n"
           "%s"
           "  -h, --help                 print this\n\nDefaults:",
           p->size_help, p->group_help,
           p->host_only ? "host" : "host, device, symmetric-host or symmetric-device (host)",
           p->has_target
               ? "      --target WHAT          it waits in an all-reduce, or computes (waits)\n"
               : "");
    for (const char *const *word = p->defaults; *word; word++)
        printf(" %s", *word);
    printf("\n");
}

/* Copies the flags that the harness reads to `words`, and returns their number. */
static int sift_flags(const perf_program *p, int argc, char **argv, char **words, bool *computes)
{
    int count = 0;
    static const struct option longs[] = {{"minbytes", 1, NULL, 0},
                                          {"maxbytes", 1, NULL, 0},
                                          {"stepfactor", 1, NULL, 0},
                                          {"agg_iters", 1, NULL, 0},
                                          {"iters", 1, NULL, 0},
                                          {"warmup_iters", 1, NULL, 0},
                                          {"mem", 1, NULL, 0},
                                          {"ranks", 1, NULL, 0},
                                          {"net", 1, NULL, 0},
                                          {"compare", 1, NULL, 0},
                                          {"help", 0, NULL, 'h'},
                                          {"target", 1, NULL, 't'},
                                          {0}};

    for (int word = optind, key;
         (key = getopt_long(argc, argv, "+:b:e:f:m:n:w:h", longs, NULL)) != -1; word = optind) {
        if (key == '?' || (key == 't' && !p->has_target))
            PERF_REFUSE("unknown flag '%s'; --help lists them", argv[word]);
        if (key == 'h') {
            print_help(p);
            exit(0);
        }
        if (key == 't' && !(*computes = strcmp(optarg, "computes") == 0) &&
            strcmp(optarg, "waits") != 0)
            PERF_REFUSE("--target takes waits or computes, not '%s'", optarg);
        while (key != 't' && word < optind)
            words[count++] = argv[word++];
    }
    while (optind < argc)
        words[count++] = argv[optind++];
    optind = 1;
    return count;
}

perf_options perf_rma_parse(const perf_program *p, int argc, char **argv, bool *target_computes)
{

    char **words = perf_calloc(argc + sizeof p->defaults / sizeof *p->defaults, sizeof *words);
    int count = 1;
    words[0] = argv[0];
    for (const char *const *word = p->defaults; *word; word++)
        words[count++] = (char *)*word;
    count += sift_flags(p, argc, argv, words + count, target_computes);

    perf_options o = perf_options_parse(&(perf_collective){0}, count, words);
    o.argc = argc;
    o.argv = argv;
    free(words);
    if (o.rival > PERF_MPI)
        PERF_REFUSE("one-sided calls are not compared with %s: --compare takes mpi",
                    perf_rival_names[o.rival].title);
    if (!o.min_bytes)
        PERF_REFUSE("the first size (-b) must be above 0");
    if (p->host_only && (o.memory == PERF_DEVICE || o.symmetric))
        PERF_REFUSE("these calls work on host memory only: --mem takes host");
    if (o.rival == PERF_MPI && o.max_bytes > INT_MAX)
        PERF_REFUSE("MPI has no counts above %d: lower -e", INT_MAX);
    return o;
}

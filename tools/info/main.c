/* rlx-info: what the library is, what it sees, and what it would choose. */
#include "check/check.h"
#include "print.h"

#include <getopt.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "Usage: rlx-info\n"
    "           Print the build, the algorithms, the networks, the devices and the settings.\n"
    "       rlx-info --plan COLLECTIVE [--nodes N] [--ranks-per-node M] [--mem host|device]\n"
    "           Print each size's choice of algorithm, and the model's estimate for each.\n"
    "           The default is 1 node of 8 ranks, on device memory if there is a GPU here.\n"
    "       mpirun ... rlx-info --check\n"
    "           Try every link of the job, and say what to fix. Another launcher will do,\n"
    "           with RLX_COMM_ID set to rank 0's host:port.\n"
    "       rlx-info --settings-markdown\n"
    "           Print the settings as a Markdown table.\n";

typedef struct {
    bool plan, check, markdown, has_shape, has_kind;
    plan_query query;
} request;

static request parse(int argc, char **argv)
{
    static const struct option flags[] = {{"plan", required_argument, NULL, 'p'},
                                          {"nodes", required_argument, NULL, 'n'},
                                          {"ranks-per-node", required_argument, NULL, 'r'},
                                          {"mem", required_argument, NULL, 'm'},
                                          {"settings-markdown", no_argument, NULL, 's'},
                                          {"check", no_argument, NULL, 'c'},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    request r = {.query = {.nodes = 1, .ranks_per_node = 8}};

    for (int word = optind, key; (key = getopt_long(argc, argv, "+:h", flags, NULL)) != -1;
         word = optind) {
        r.has_shape |= key == 'n' || key == 'r' || key == 'm';
        switch (key) {
        case 'p':
            r.plan = true;
            r.query.collective = parse_collective("--plan", optarg);
            break;
        case 'n':
            r.query.nodes = parse_count("--nodes", optarg, 1, INT_MAX);
            break;
        case 'r':
            r.query.ranks_per_node = parse_count("--ranks-per-node", optarg, 1, INT_MAX);
            break;
        case 'm':
            r.has_kind = true;
            r.query.kind = parse_kind(optarg);
            break;
        case 'c':
            r.check = true;
            break;
        case 's':
            r.markdown = true;
            break;
        case 'h':
            fputs(usage, stdout);
            exit(0);
        default:
            refuse_flag(key, argv[word]);
        }
    }
    if (optind < argc)
        refuse("unexpected argument '%s'; --help lists the flags", argv[optind]);
    if (r.has_shape && !r.plan)
        refuse("--nodes, --ranks-per-node and --mem need --plan");
    if (r.plan + r.check + r.markdown > 1)
        refuse("--plan, --check and --settings-markdown do not go together");
    return r;
}

static rlxResult_t answer(request *r)
{
    int gpus = 0;

    if (r->markdown)
        return print_settings_markdown();
    if (!r->plan) {
        const rlxResult_t result = print_system();
        return result == rlxSuccess ? print_settings() : result;
    }
    if (!r->has_kind && rlxGetDeviceCount(&gpus) == rlxSuccess && gpus > 0)
        r->query.kind = rlxMemDevice;
    return print_plan(&r->query);
}

int main(int argc, char **argv)
{
    request r = parse(argc, argv);
    const int status = r.check ? check_job() : 0;
    const rlxResult_t result = r.check ? rlxSuccess : answer(&r);

    if (fflush(stdout) != 0 || ferror(stdout)) {
        fprintf(stderr, "rlx-info: cannot write to stdout\n");
        return 1;
    }
    if (result != rlxSuccess)
        fprintf(stderr, "rlx-info: %s\n", rlxGetLastError(NULL));
    return status || result != rlxSuccess;
}

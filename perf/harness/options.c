#include "options.h"

#include "compare.h"
#include "fail.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Limits that keep every product of two options from overflowing. */
#define MAX_BYTES ((size_t)1 << 46)
enum { MAX_LOCAL = 1024, MAX_AGGREGATED = 1 << 16 };

enum { MEM = 256, RANKS, SHARE_GPU, SHOW_PLAN, COMPARE, REWRITE, OUT_OF_PLACE, NET };

typedef struct {
    int key;
    const char *name, *argument, *help;
} flag;

static const flag flags[] = {
    {'b', "minbytes", "SIZE", "first size, such as 8, 4K, 64M or 1G (32M)"},
    {'e', "maxbytes", "SIZE", "last size (32M)"},
    {'i', "stepbytes", "SIZE", "add this between sizes (1M)"},
    {'f', "stepfactor", "N", "multiply by this between sizes instead"},
    {'d', "datatype", "TYPE", "one of the types below, or all (float)"},
    {'o', "op", "OP", "one of the operators below, or all (sum)"},
    {'r', "root", "RANK", "the root, or all (0)"},
    {'u', "unalign", "N", "start the buffers this many elements in (0)"},
    {'n', "iters", "N", "timed iterations (20, or more if those are too brief to measure)"},
    {'w', "warmup_iters", "N", "untimed iterations before them (5)"},
    {'m', "agg_iters", "N", "calls in an iteration, as one group (1)"},
    {'N', "run_cycles", "N", "repeat everything; 0 is for ever (1)"},
    {'c', "check", "N", "checked calls for each test (1)"},
    {'a', "average", "0..3", "report the time of rank 0, the mean, the least or the most (1)"},
    {'z', "blocking", "0..3", "after each iteration: 1 or 3 wait and meet, 2 only wait (0)"},
    {'G', "cudagraph", "N", "capture the iterations in a CUDA graph, and launch it N times"},
    {'T', "timeout", "SECONDS", "fail if starting up, or one test, takes longer"},
    {'J', "output_file", "FILE", "also write the results as JSON"},
    {'t', "nthreads", "N", "threads in a process (1)"},
    {'g', "ngpus", "N", "ranks in a thread (1)"},
    {'p', "parallel_init", "0|1", "no effect: threads always start their own ranks"},
    {'R', "local_register", "0..2", "1 registers the buffers; 2 makes them symmetric (0)"},
    {MEM, "mem", "KIND", "host, device, symmetric, symmetric-host or symmetric-device"},
    {RANKS, "ranks", "N", "start N processes here, without MPI"},
    {NET, "net", "NAME", "what carries data between nodes: tcp, ucx, ofi or mpi"},
    {SHARE_GPU, "share-gpu", NULL, "put all of a thread's ranks on one GPU and one stream"},
    {SHOW_PLAN, "show-plan", NULL, "print the planner's choice for each size"},
    {COMPARE, "compare", "RIVAL",
     "also time mpi, nccl, plain (rlx on aligned floats), bare or pipes"},
    {REWRITE, "rewrite", NULL, "overwrite the input before each call, and count that time too"},
    {OUT_OF_PLACE, "out-of-place", NULL, "do not time the in-place form"},
    {'h', "help", NULL, "print this"},
};
enum { FLAGS = sizeof flags / sizeof *flags };

const struct perf_rival_name perf_rival_names[PERF_LIBRARIES] = {[PERF_MPI] = {"mpi", "MPI"},
                                                                 [PERF_NCCL] = {"nccl", "NCCL"},
                                                                 [PERF_PLAIN] = {"plain", "plain"},
                                                                 [PERF_BARE] = {"bare", "bare"},
                                                                 [PERF_PIPES] = {"pipes", "pipes"}};

static const char *type_names(char text[static 128])
{
    for (int i = 0, at = 0; i < PERF_TYPES; i++)
        at += snprintf(text + at, 128 - at, i ? " %s" : "%s", perf_types[i].name);
    return text;
}

static const char *op_names(char text[static 128])
{
    for (int i = 0, at = 0; i < PERF_OPS; i++)
        at += snprintf(text + at, 128 - at, i ? " %s" : "%s", perf_ops[i].name);
    return text;
}

static void print_help(const perf_collective *collective)
{
    char text[128];

    printf("Usage: [mpirun -np N] %s [flags]\n\n", program_invocation_short_name);
    printf("Times and checks %s, on the GPU if there is one, else on host memory.\n\n",
           collective->name);
    for (const flag *f = flags; f < flags + FLAGS; f++) {
        snprintf(text, sizeof text, "--%s %s", f->name, f->argument ? f->argument : "");
        if (f->key < MEM)
            printf("  -%c, %-22s %s\n", f->key, text, f->help);
        else
            printf("      %-22s %s\n", text, f->help);
    }
    printf("\nTypes: %s\n", type_names(text));
    printf("Operators: %s\n", op_names(text));
}

static _Noreturn void refuse(const flag *f, const char *text, const char *wanted)
{
    if (f->key < MEM)
        PERF_REFUSE("-%c (--%s) takes %s, not '%s'", f->key, f->name, wanted, text);
    PERF_REFUSE("--%s takes %s, not '%s'", f->name, wanted, text);
}

static int parse_int(const flag *f, const char *text, int low, int high)
{
    char *end, wanted[64];
    const long long value = strtoll(text, &end, 10);

    if (end != text && !*end && value >= low && value <= high)
        return (int)value;
    snprintf(wanted, sizeof wanted, "a whole number from %d to %d", low, high);
    refuse(f, text, wanted);
}

static size_t parse_size(const flag *f, const char *text, size_t low)
{
    static const char units[] = "KMGT";
    char *end;
    double value = strtod(text, &end);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;

    if (unit) {
        value *= (double)((size_t)1 << 10 * (unit - units + 1));
        end++;
    }
    const bool ends_well = !*end || !strcasecmp(end, "B") || (unit && !strcasecmp(end, "iB"));
    if (!isdigit((unsigned char)*text) || !ends_well || value < (double)low ||
        value > (double)MAX_BYTES)
        refuse(f, text, low ? "a size from 1 to 64T, such as 4K" : "a size up to 64T, such as 4K");
    return (size_t)value;
}

static void parse_memory(perf_options *o, const flag *f, const char *text)
{
    static const struct {
        const char *name;
        perf_memory memory;
        bool symmetric;
    } kinds[] = {{"host", PERF_HOST, false},
                 {"device", PERF_DEVICE, false},
                 {"symmetric", PERF_ANY_MEMORY, true},
                 {"symmetric-host", PERF_HOST, true},
                 {"symmetric-device", PERF_DEVICE, true}};

    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        if (strcmp(text, kinds[i].name) == 0) {
            o->memory = kinds[i].memory;
            o->symmetric |= kinds[i].symmetric;
            return;
        }
    }
    refuse(f, text, f->help);
}

static void parse_type(perf_options *o, const char *text)
{
    char names[128];

    o->type = perf_type_find(text);
    if (!o->type && strcmp(text, "all") != 0)
        PERF_REFUSE("-d (--datatype) takes all or one of %s, not '%s'", type_names(names), text);
}

static void parse_op(perf_options *o, const char *text)
{
    char names[128];

    o->op = perf_op_find(text);
    if (!o->op && strcmp(text, "all") != 0)
        PERF_REFUSE("-o (--op) takes all or one of %s, not '%s'", op_names(names), text);
}

static void parse_registration(perf_options *o, const flag *f, const char *text)
{
    const int level = parse_int(f, text, 0, 2);
    o->registered = level == 1;
    o->symmetric |= level == 2;
}

static perf_library parse_rival(const flag *f, const char *text)
{
    for (perf_library rival = PERF_MPI; rival < PERF_LIBRARIES; rival++)
        if (strcmp(text, perf_rival_names[rival].key) == 0)
            return rival;
    refuse(f, text, "mpi, nccl, plain, bare or pipes");
}

static void apply(perf_options *o, const flag *f, const char *text)
{
    // clang-format off
    switch (f->key) {
    case 'b': o->min_bytes = parse_size(f, text, 0); break;
    case 'e': o->max_bytes = parse_size(f, text, 0); break;
    case 'i': o->step_bytes = parse_size(f, text, 1); break;
    case 'f': o->step_factor = parse_int(f, text, 1, 1 << 16); break;
    case 'd': parse_type(o, text); break;
    case 'o': parse_op(o, text); break;
    case 'u': o->unalign = parse_int(f, text, 0, 1 << 20); break;
    case 'n': o->iters = parse_int(f, text, 1, INT_MAX); break;
    case 'w': o->warmup_iters = parse_int(f, text, 0, INT_MAX); break;
    case 'm': o->agg_iters = parse_int(f, text, 1, MAX_AGGREGATED); break;
    case 'N': o->cycles = parse_int(f, text, 0, INT_MAX); break;
    case 'c': o->checks = parse_int(f, text, 0, INT_MAX); break;
    case 'a': o->average = parse_int(f, text, 0, 3); break;
    case 'z': o->blocking = parse_int(f, text, 0, 3); break;
    case 'G': o->graph_launches = parse_int(f, text, 0, INT_MAX); break;
    case 'T': o->timeout = parse_int(f, text, 0, INT_MAX); break;
    case 'J': o->json_path = text; break;
    case 't': o->threads = parse_int(f, text, 1, MAX_LOCAL); break;
    case 'g': o->ranks_per_thread = parse_int(f, text, 1, MAX_LOCAL); break;
    case 'p': parse_int(f, text, 0, 1); break;
    case 'R': parse_registration(o, f, text); break;
    case MEM: parse_memory(o, f, text); break;
    case RANKS: o->processes = parse_int(f, text, 1, MAX_LOCAL); break;
    case SHARE_GPU: o->share_gpu = true; break;
    case SHOW_PLAN: o->show_plan = true; break;
    case COMPARE: o->rival = parse_rival(f, text); break;
    case REWRITE: o->rewrite = true; break;
    case OUT_OF_PLACE: o->out_of_place_only = true; break;
    // clang-format on
    case 'r':
        o->root = strcmp(text, "all") == 0 ? PERF_EVERY_ROOT : parse_int(f, text, -1, INT_MAX);
        break;
    case NET:
        /* The library knows its networks, and checks a default as it would the variable. */
        if (strcmp(text, "mpi") != 0 &&
            (!*text || rlxSetSettingDefault("RLX_NET", text) != rlxSuccess))
            refuse(f, text, "mpi, or a value of RLX_NET");
        rlxSetSettingDefault("RLX_NET", NULL);
        o->net = text;
        break;
    default:
        break;
    }
}

static void need_device(perf_options *o, const char *flag_name)
{
    if (o->memory == PERF_HOST)
        PERF_REFUSE("%s needs device memory, not host memory", flag_name);
    o->memory = PERF_DEVICE;
}

/* Refuses flags that are good alone and bad together, and settles what they imply. */
static void reconcile(perf_options *o, const perf_collective *collective)
{
    if (o->min_bytes > o->max_bytes)
        PERF_REFUSE("the first size (-b, %zu) is above the last (-e, %zu)", o->min_bytes,
                    o->max_bytes);
    if (collective->reduces && o->op && o->type && o->op->integers_only && o->type->precision)
        PERF_REFUSE("-o %s takes integers, not -d %s", o->op->name, o->type->name);
    if (o->json_path && o->cycles == 0)
        PERF_REFUSE("-J writes at the end, which -N 0 never reaches");
    if (o->graph_launches && o->blocking)
        PERF_REFUSE("-z cannot wait inside the graph that -G captures");
    if (o->graph_launches)
        need_device(o, "-G");
    if (o->share_gpu)
        need_device(o, "--share-gpu");
    if (o->rival == PERF_NCCL)
        need_device(o, "--compare nccl");
    if (o->rival == PERF_NCCL && collective->reduces && o->op && o->op->integers_only)
        PERF_REFUSE("NCCL has no operator to match -o %s", o->op->name);
    if (o->rewrite && o->memory == PERF_DEVICE)
        PERF_REFUSE("--rewrite needs host memory, not device memory");
    if (o->rival == PERF_MPI)
        perf_compare_check_options(o, collective);
    if ((o->rival == PERF_MPI || o->rival == PERF_PIPES || o->rewrite) && !o->symmetric &&
        o->memory != PERF_DEVICE)
        o->memory = PERF_HOST;
}

static const flag *find_flag(int key)
{
    for (const flag *f = flags; f < flags + FLAGS; f++)
        if (f->key == key)
            return f;
    return NULL;
}

static int next_key(int argc, char **argv)
{
    struct option longs[FLAGS + 1] = {{0}};
    char shorts[2 * FLAGS + 3] = "+:", *end = shorts + 2;

    for (int i = 0; i < FLAGS; i++) {
        const flag *f = &flags[i];
        longs[i] = (struct option){f->name, f->argument != NULL, NULL, f->key};
        if (f->key < MEM)
            end += sprintf(end, f->argument ? "%c:" : "%c", f->key);
    }
    return getopt_long(argc, argv, shorts, longs, NULL);
}

perf_options perf_options_parse(const perf_collective *collective, int argc, char **argv)
{
    perf_options o = {
        .min_bytes = 32 << 20,
        .max_bytes = 32 << 20,
        .step_bytes = 1 << 20,
        .step_factor = 1,
        .warmup_iters = 5,
        .agg_iters = 1,
        .cycles = 1,
        .checks = 1,
        .type = perf_type_find("float"),
        .op = perf_op_find("sum"),
        .threads = 1,
        .ranks_per_thread = 1,
        .average = PERF_MEAN,
        .argc = argc,
        .argv = argv,
    };

    for (int word = optind, key; (key = next_key(argc, argv)) != -1; word = optind) {
        const flag *f = find_flag(key);
        if (key == ':')
            PERF_REFUSE("%s needs a value", argv[word]);
        if (!f)
            PERF_REFUSE("unknown flag '%s'; --help lists them", argv[word]);
        if (key == 'h') {
            print_help(collective);
            exit(0);
        }
        apply(&o, f, optarg);
    }
    if (optind < argc)
        PERF_REFUSE("unexpected argument '%s'; --help lists the flags", argv[optind]);
    reconcile(&o, collective);
    return o;
}

size_t perf_options_next_size(const perf_options *o, size_t bytes)
{
    if (o->step_factor == 1)
        return bytes + o->step_bytes;
    return bytes ? bytes * (size_t)o->step_factor : 1;
}

#include "json.h"

#include "fail.h"
#include "nccl_ranks.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

FILE *perf_json_open(const char *path)
{
    FILE *file = fopen(path, "ae"); /* earlier results stay until there are new ones */
    if (!file)
        PERF_FAIL("cannot write '%s' (-J): %s", path, strerror(errno));
    return file;
}

/* The length of the well-formed multi-byte UTF-8 character at `s`, or 0. */
static int utf8_length(const unsigned char *s)
{
    static const unsigned least[] = {0, 0, 0x80, 0x800, 0x10000};
    const int length = *s >= 0xf8 ? 0 : *s >= 0xf0 ? 4 : *s >= 0xe0 ? 3 : *s >= 0xc0 ? 2 : 0;
    unsigned code = *s & (0x7fu >> length);

    for (int i = 1; i < length; i++) {
        if ((s[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (s[i] & 0x3f);
    }
    const bool surrogate = code >= 0xd800 && code <= 0xdfff;
    return code >= least[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

/* Arguments and names are any bytes, and JSON is Unicode. */
static void put_string(FILE *file, const char *text)
{
    fputc('"', file);
    for (const unsigned char *s = (const unsigned char *)text; *s;) {
        const int length = *s < 0x80 ? 1 : utf8_length(s);
        if (length == 0)
            fputs("\\ufffd", file);
        else if (*s < 0x20 || *s == '"' || *s == '\\')
            fprintf(file, "\\u%04x", *s);
        else
            fwrite(s, 1, length, file);
        s += length ? length : 1;
    }
    fputc('"', file);
}

static const char *boolean(bool value) { return value ? "true" : "false"; }

static void put_setup(FILE *file, const perf_results *r)
{
    const perf_worker *w = r->worker;
    const perf_options *o = w->options;
    int version = 0;

    perf_require(rlxGetVersion(&version), NULL);
    fprintf(file, "  \"rlx_version\": %d,\n  \"collective\": \"%s\",\n  \"args\": [", version,
            w->collective->name);
    for (int i = 0; i < o->argc; i++) {
        fputs(i ? ", " : "", file);
        put_string(file, o->argv[i]);
    }
    fprintf(file, "],\n  \"memory\": \"%s\",\n", perf_results_memory(r));
    if (w->nccl_ranks) {
        fputs("  \"nccl\": {\"path\": ", file);
        put_string(file, perf_nccl.path);
        fprintf(file, ", \"version\": %d, \"drop_in\": %s, \"own_buffers\": %s},\n",
                perf_nccl.version, boolean(perf_nccl.is_drop_in),
                boolean(perf_nccl_has_own_buffers(o)));
    }
    fprintf(file, "  \"simulated_gpu\": %s,\n  \"shared_gpu\": %s,\n  \"ranks\": [",
            boolean(perf_results_simulated(r)), boolean(perf_results_share_gpu(r)));
    for (int rank = 0; rank < w->nranks; rank++) {
        const perf_place *p = &r->places[rank];
        fprintf(file, "%s\n    {\"rank\": %d, \"pid\": %d, \"host\": ", rank ? "," : "", rank,
                p->pid);
        put_string(file, p->host);
        if (p->device != RLX_DEVICE_NONE) {
            fprintf(file, ", \"device\": %d, \"device_name\": ", p->device);
            put_string(file, p->device_name);
        }
        fputc('}', file);
    }
    fputs("\n  ],\n", file);
}

static bool has_in_place(const perf_worker *w)
{
    return !w->collective->no_in_place && !w->options->out_of_place_only;
}

static void put_timing(FILE *file, const char *key, const perf_timing *t, perf_library rival)
{
    fprintf(file, ",\n     \"%s\": {\"iters\": %d, \"time\": %.9g, \"alg_bw\": %.9g, ", key,
            t->iters, t->microseconds, t->algbw);
    fprintf(file, "\"bus_bw\": %.9g, \"nwrong\": ", t->busbw);
    if (t->wrong < 0)
        fputs("null", file);
    else
        fprintf(file, "%lld", t->wrong);
    if (rival)
        fprintf(file, ", \"%s_time\": %.9g, \"ratio\": %.9g", perf_rival_names[rival].key,
                t->rival_microseconds, perf_ratio(t));
    if (t->rival_wrong >= 0)
        fprintf(file, ", \"%s_nwrong\": %lld", perf_rival_names[rival].key, t->rival_wrong);
    fputc('}', file);
}

static void put_row(FILE *file, const perf_worker *w, const perf_row *row)
{
    const perf_test *t = &row->test;

    fprintf(file, "\n    {\"size\": %zu, \"count\": %zu, \"type\": \"%s\", ", t->bytes, t->count,
            t->type->name);
    fprintf(file, "\"redop\": \"%s\", \"root\": %d", t->op ? t->op->name : "none", t->root);
    if (row->algorithm)
        fprintf(file, ", \"algorithm\": \"%s\"", row->algorithm);
    put_timing(file, "out_of_place", &row->out_of_place, w->options->rival);
    if (has_in_place(w))
        put_timing(file, "in_place", &row->in_place, w->options->rival);
    fputc('}', file);
}

static void put_ratios(FILE *file, const char *key, perf_ratios ratios)
{
    fprintf(file, "  \"%s\": {\"minimum\": %.9g, \"geometric_mean\": %.9g},\n", key, ratios.minimum,
            ratios.geometric_mean);
}

void perf_json_write(FILE *file, const perf_results *r)
{
    const perf_worker *w = r->worker;

    if (ftruncate(fileno(file), 0) != 0 && errno != EINVAL) /* that is a pipe or a device */
        PERF_FAIL("cannot write '%s' (-J): %s", w->options->json_path, strerror(errno));
    fputs("{\n", file);
    put_setup(file, r);
    fputs("  \"results\": [", file);
    for (size_t i = 0; i < r->nrows; i++) {
        fputs(i ? "," : "", file);
        put_row(file, w, &r->rows[i]);
    }
    fputs("\n  ],\n", file);
    if (w->options->rival)
        put_ratios(file, "out_of_place_ratio", perf_results_ratios(r, false));
    if (w->options->rival && has_in_place(w))
        put_ratios(file, "in_place_ratio", perf_results_ratios(r, true));
    fprintf(file, "  \"average_bus_bw\": %.9g,\n  \"nwrong\": ", perf_results_mean_busbw(r));
    if (w->options->checks)
        fprintf(file, "%lld\n}\n", perf_results_wrong(r));
    else
        fputs("null\n}\n", file);

    const bool failed = ferror(file);
    if (fclose(file) != 0 || failed)
        PERF_FAIL("cannot write '%s' (-J): %s", w->options->json_path, strerror(errno));
}

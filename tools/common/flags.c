#include "common.h"

#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

_Noreturn void refuse(const char *format, ...)
{
    va_list args;

    fprintf(stderr, "%s: ", program_invocation_short_name);
    va_start(args, format);
    vfprintf(stderr, format, args);
    va_end(args);
    fprintf(stderr, "\n");
    exit(2);
}

int next_flag(int argc, char **argv, const char *letters, const struct option *flags)
{
    const char *word = argv[optind];
    int index = -1;
    const int key = getopt_long(argc, argv, letters, flags, &index);

    if (key == ':')
        refuse("%s needs a value", word);
    if (key == '?' || (index >= 0 && strcspn(word + 2, "=") != strlen(flags[index].name)))
        refuse("unknown flag '%s'; --help lists them", word);
    if (key == -1 && optind < argc)
        refuse("unexpected argument '%s'; --help lists the flags", argv[optind]);
    return key;
}

/* Takes all_reduce and all-reduce for allreduce. */
static bool spells(const char *text, const char *name)
{
    for (; *text; text++)
        if (*text != '_' && *text != '-' && *text != *name++)
            return false;
    return !*name;
}

rlxCollective_t parse_collective(const char *flag, const char *text)
{
    char names[256] = "";

    for (rlxCollective_t c = 0; rlxGetCollectiveName(c); c++) {
        const size_t used = strlen(names);
        if (spells(text, rlxGetCollectiveName(c)))
            return c;
        snprintf(names + used, sizeof names - used, " %s", rlxGetCollectiveName(c));
    }
    refuse("%s takes one of%s, not '%s'", flag, names, text);
}

int parse_count(const char *flag, const char *text, int least, int most)
{
    char *end;
    const long long value = strtoll(text, &end, 10);

    if (*end || value < least || value > most)
        refuse("%s takes a whole number from %d to %d, not '%s'", flag, least, most, text);
    return (int)value;
}

size_t parse_size(const char *flag, const char *text)
{
    static const char units[] = "KMGT";
    char *end;
    const long long value = strtoll(text, &end, 10);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    const int shift = unit ? 10 * (int)(unit - units + 1) : 0;

    end += unit != NULL;
    if ((*end && strcasecmp(end, "B") != 0 && !(unit && strcasecmp(end, "iB") == 0)) || value < 1 ||
        value > (1LL << 40) >> shift)
        refuse("%s takes a size from 1 to 1T, such as 64K or 4MiB, not '%s'", flag, text);
    return (size_t)value << shift;
}

rlxMemKind_t parse_kind(const char *text)
{
    if (strcmp(text, "host") != 0 && strcmp(text, "device") != 0)
        refuse("--mem takes host or device, not '%s'", text);
    return strcmp(text, "host") == 0 ? rlxMemHost : rlxMemDevice;
}

static void print_link(const char *name, rlxLinkRates_t link)
{
    printf("# %s links: latency %.3g us, overhead %.3g us, bandwidth %.4g GB/s\n", name,
           link.latency, link.overhead, link.bandwidth);
}

void print_rates(const rlxRates_t *rates, bool local, bool network)
{
    if (local)
        print_link("local", rates->local);
    if (network)
        print_link("network", rates->network);
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count, size);
    if (!memory) {
        fprintf(stderr, "%s: out of memory for %zu bytes\n", program_invocation_short_name,
                count * size);
        _Exit(1);
    }
    return memory;
}

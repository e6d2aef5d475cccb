#include "base/settings.h"

#include "base/error.h"
#include "base/link.h"
#include "base/log.h"
#include "base/sized.h"

#include <ctype.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

typedef enum { FLAG, NUMBER, SIZE, SECONDS, LEVEL, DEVICE, WORD, TEXT, SECRET } value_kind;

typedef struct {
    const char *name;
    const char *fallback;
    size_t offset;
    const char *field; /* in rlxConfig_t */
    size_t field_offset;
    value_kind kind;
    bool shared;
    bool later; /* its field came after the first release, so 0 there means "not given" */
    double min, max;
    const char *help;
} setting;

#define AT(member) .offset = offsetof(rlx_settings, member)
#define FIELD(member) .field = #member, .field_offset = offsetof(rlxConfig_t, member)
#define MIB 1048576.0

static const setting table[] = {
    {"RLX_DEBUG", "warn", AT(debug), .kind = LEVEL,
     .help = "What goes to stderr: info adds links and chosen plans, trace adds connections and "
             "kernel launches."},
    {"RLX_DEBUG_FILE", "", AT(debug_file), .kind = TEXT,
     .help = "Append that to this file instead, with %h for the host and %p for the process. A "
             "process keeps the first name that it sees."},
    {"RLX_ALGO", "auto", AT(algo), FIELD(algo), .kind = WORD, .shared = true,
     .help = "Force an algorithm, for the collectives that have it and wherever it applies. Also "
             "takes a list to choose from (ring,tree) or to avoid (^ring), and lists for single "
             "collectives (ring;allreduce:tree)."},
    {"RLX_TUNE_FILE", "", AT(tune_file), FIELD(tuneFile), .kind = TEXT, .shared = true,
     .help = "A file from rlx-tune, whose measurements choose the algorithms. Its name may differ "
             "between ranks, but not what it says."},
    {"RLX_TIMEOUT", "600", AT(timeout), FIELD(timeout), .kind = SECONDS, .min = 0.001, .max = 1e9,
     .help = "Seconds without progress before a call or init fails."},
    {"RLX_HEARTBEAT", "30", AT(heartbeat), FIELD(heartbeat), .kind = SECONDS, .shared = true,
     .min = 0.05, .max = 1e9,
     .help = "Seconds within which a rank that has frozen or been cut off is reported as lost."},
    {"RLX_TRACE", "", AT(trace), .kind = TEXT,
     .help = "Write a timeline of each process's calls to this file, for Perfetto. Rank N's "
             "process adds .N to the name, unless it has %r or %p."},
    {"RLX_REPRODUCIBLE", "0", AT(reproducible), FIELD(reproducible), .kind = FLAG, .shared = true,
     .max = 1,
     .help = "Reduce floats in rank order in a wider accumulator, and round once, so that a result "
             "depends on its inputs alone."},
    {"RLX_DEVICE", "auto", AT(device), FIELD(device), .kind = DEVICE, .min = -1, .max = 1023,
     .help = "The GPU that a communicator binds to: auto is the thread's current one, none makes a "
             "host-only job."},
    {"RLX_MAX_CTAS", "16", AT(max_ctas), FIELD(maxCTAs), .kind = NUMBER, .min = 1,
     .max = RLX_MAX_CHANNELS,
     .help = "The most GPU blocks that a call uses. The lowest value among the ranks holds."},
    {"RLX_P2P_DISABLE", "0", AT(p2p_disable), FIELD(p2pDisable), .kind = FLAG, .max = 1,
     .help = "Send this rank's GPU data through pinned host memory, not straight to other GPUs."},
    {"RLX_ZERO_COPY", "1", AT(zero_copy), FIELD(zeroCopy), .kind = FLAG, .max = 1,
     .help = "Let peers read this rank's buffers in place where they have them mapped."},
    {"RLX_MULTICAST", "0", AT(multicast), .kind = FLAG, .shared = true, .max = 1,
     .help =
         "Reduce and gather symmetric and registered buffers in the NVLink switch, with up to 8 "
         "blocks for any large call. It has not run on such hardware yet."},
    {"RLX_GPUDIRECT", "0", AT(gpudirect), .kind = FLAG, .shared = true, .max = 1,
     .help = "Let the network read and write GPU memory itself, by RDMA. It has not run on such "
             "hardware yet."},
    {"RLX_GRAPH_MIXING", "1", AT(graph_mixing), .kind = FLAG, .max = 1,
     .help = "Order a graph's replays among the rank's other calls, with two event nodes. With 0 "
             "the program orders them, calls can be captured in a conditional node's body, and a "
             "capture shares only registered buffers with other processes."},
    {"RLX_HOST_BUFFSIZE", "16M", AT(host_bytes), FIELD(hostBuffBytes), .kind = SIZE, .shared = true,
     .min = 1, .max = 1024 * MIB,
     .help = "The most shared memory for a rank's host links. Slots are 1 to 32 KiB, or to 256 KiB "
             "with several nodes."},
    {"RLX_DEVICE_BUFFSIZE", "30M", AT(device_bytes), FIELD(deviceBuffBytes), .kind = SIZE,
     .shared = true, .min = 1, .max = 1024 * MIB,
     .help = "The most GPU memory for a rank's links. Slots are 1 to 256 KiB."},
    {"RLX_WORK_BUFFSIZE", "12M", AT(work_bytes), FIELD(workBuffBytes), .kind = SIZE, .min = 65536,
     .max = 1024 * MIB,
     .help = "Pinned memory that describes large groups to the GPU, about 90 bytes a call. A graph "
             "holds its share until it is destroyed."},
    {"RLX_HEAP_SIZE", "1T", AT(heap_bytes), FIELD(heapBytes), .kind = SIZE, .shared = true,
     .min = 1, .max = MIB * MIB,
     .help = "The most that a rank's symmetric heap grows to, on the host and on the GPU each. It "
             "grows in multiples of 2 MiB."},
    {"RLX_NET", "auto", AT(net), FIELD(net), .kind = WORD, .shared = true,
     .help =
         "What carries data between nodes: auto takes the first network that suits every rank. One "
         "for RDMA suits a rank that can load its library and start it on an RDMA port."},
    {"RLX_NET_BUFFSIZE", "16M", AT(net_bytes), FIELD(netBuffBytes), .kind = SIZE, .shared = true,
     .min = 1, .max = 1024 * MIB,
     .help = "Memory for a rank's data on its way to and from other nodes, once each for host "
             "calls, GPU calls and one-sided calls."},
    {"RLX_SOCKET_IFNAME", "", AT(ifname), .kind = TEXT,
     .help = "Interfaces for reaching other nodes: prefixes with commas between them, after ^ to "
             "exclude them, after = to match whole names. Loopback serves if there is no other."},
    {"RLX_IB_HCA", "", AT(hca), .kind = TEXT,
     .help = "RDMA adapters to use, written as for RLX_SOCKET_IFNAME. Each may end in a colon and "
             "a port."},
    {"RLX_IB_GID_INDEX", "", AT(gid_index), .kind = NUMBER, .max = 255,
     .help = "The entry of a RoCE port's GID table to use. Otherwise UCX chooses."},
    {"RLX_HOSTID", "", AT(hostid), .kind = WORD,
     .help = "Ranks with different values count as different nodes."},
    {"RLX_COMM_ID", "", AT(comm_id), .kind = TEXT,
     .help = "For rlxCommInitEnv: where rank 0 listens, as host:port or [IPv6 address]:port. "
             "Under a launcher it is seldom needed."},
    {"RLX_SECRET", "", AT(secret), .kind = SECRET,
     .help = "For rlxCommInitEnv and rlxGetUniqueIdAt: text that all ranks of the job know and "
             "nobody else does. Required where no launcher tells one job from another. With "
             "RLX_ENCRYPT it enters every communicator's key, and needs 32 characters."},
    {"RLX_ENCRYPT", "0", AT(encrypt), FIELD(encrypt), .kind = FLAG, .shared = true, .later = true,
     .max = 1,
     .help = "Encrypt and authenticate all that leaves a node, with TLS 1.3 from OpenSSL. Set "
             "RLX_SECRET too. Data then goes by TCP."},
    {"RLX_RANK", "", AT(rank), .kind = NUMBER, .max = RLX_MAX_RANKS - 1,
     .help = "For rlxCommInitEnv: this process's rank, in place of the launcher's."},
    {"RLX_NRANKS", "", AT(nranks), .kind = NUMBER, .min = 1, .max = RLX_MAX_RANKS,
     .help = "For rlxCommInitEnv: the number of ranks, in place of the launcher's."},
    {"RLX_REPLACE_GLOO", "0", AT(replace_gloo), .kind = FLAG, .max = 1,
     .help =
         "For the Python package: give rlx to a PyTorch program that asks for the gloo backend."},
};

#define FOR_EACH_SETTING(s)                                                                        \
    for (const setting *(s) = table; (s) < table + RLX_COUNT_OF(table); (s)++)

static bool is_text(const setting *s)
{
    return s->kind == WORD || s->kind == TEXT || s->kind == SECRET;
}

static void describe_values(const setting *s, char *out, size_t room)
{
    if (is_text(s))
        snprintf(out, room, "text of up to %d characters", RLX_SETTING_TEXT - 1);
    else if (s->kind == FLAG)
        snprintf(out, room, "0 or 1");
    else if (s->kind == LEVEL)
        snprintf(out, room, "none, warn, info or trace");
    else if (s->kind == DEVICE)
        snprintf(out, room, "auto, none or a CUDA ordinal");
    else if (s->kind == SECONDS)
        snprintf(out, room, "never, or seconds from %g to %.0f", s->min, s->max);
    else if (s->kind == SIZE)
        snprintf(out, room, "a size such as 64K or 4MiB, from %.0f bytes to 1%c", s->min,
                 s->max < MIB * MIB ? 'G' : 'T');
    else
        snprintf(out, room, "a whole number from %.0f to %.0f", s->min, s->max);
}

static rlxResult_t refuse(const setting *s, bool from_config, const char *value)
{
    char accepted[128];
    describe_values(s, accepted, sizeof accepted);
    return RLX_REFUSE("%s%s is \"%.64s\", but takes %s", from_config ? "config." : "",
                      from_config ? s->field : s->name, s->kind == SECRET ? "..." : value,
                      accepted);
}

static const char *skip_spaces(const char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

static int find_word(const char *word, const char *const *words)
{
    for (int i = 0; words[i]; i++)
        if (strcasecmp(word, words[i]) == 0)
            return i;
    return -1;
}

bool rlx_parse_decimal(const char *text, double *value, const char **rest)
{
    double scale = 1;
    bool point = false, digits = false;
    for (*value = 0; isdigit((unsigned char)*text) || (*text == '.' && !point); text++) {
        if (*text == '.') {
            point = true;
            continue;
        }
        digits = true;
        *value = *value * 10 + (*text - '0');
        scale *= point ? 10 : 1;
    }
    *value /= scale;
    *rest = skip_spaces(text);
    return digits;
}

bool rlx_parse_int(const char *text, int *value)
{
    double number;
    const char *rest;
    if (!rlx_parse_decimal(skip_spaces(text), &number, &rest) || *rest || !(number <= INT_MAX))
        return false;
    *value = (int)number;
    return *value == number;
}

bool rlx_parse_size(const char *text, double *bytes)
{
    static const char *const units[] = {"",    "b", "b",  "k",   "kb", "kib", "m",   "mb",
                                        "mib", "g", "gb", "gib", "t",  "tb",  "tib", NULL};
    const char *rest;
    const int unit = rlx_parse_decimal(text, bytes, &rest) ? find_word(rest, units) : -1;
    if (unit >= 0)
        *bytes *= (double)((uint64_t)1 << 10 * (unit / 3));
    return unit >= 0;
}

static bool parse_number(const setting *s, const char *text, double *value)
{
    static const char *const flags[] = {"0", "1", "no", "yes", "off", "on", "false", "true", NULL};
    static const char *const levels[] = {"none", "warn", "info", "trace", NULL};
    static const char *const devices[] = {"auto", "none", NULL};

    if (s->kind == FLAG || s->kind == LEVEL) {
        const int found = find_word(text, s->kind == FLAG ? flags : levels);
        *value = s->kind == FLAG ? found % 2 : found;
        return found >= 0;
    }
    if (s->kind == DEVICE && find_word(text, devices) >= 0) {
        *value = find_word(text, devices) ? RLX_DEVICE_NONE : RLX_DEVICE_AUTO;
        return true;
    }
    if (s->kind == SECONDS && strcasecmp(text, "never") == 0) {
        *value = INFINITY;
        return true;
    }
    const char *rest = "";
    if (s->kind == SIZE ? !rlx_parse_size(text, value) : !rlx_parse_decimal(text, value, &rest))
        return false;
    if (*rest && !(s->kind == SECONDS && strcasecmp(rest, "s") == 0))
        return false;
    if (*value < s->min || *value > s->max)
        return false;
    return s->kind == SIZE || s->kind == SECONDS || *value == (int)*value;
}

static double load_number(const setting *s, const void *at)
{
    if (s->kind == SECONDS)
        return *(const double *)at;
    return s->kind == SIZE ? (double)*(const int64_t *)at : *(const int *)at;
}

static void store_number(const setting *s, rlx_settings *settings, double value)
{
    void *member = (char *)settings + s->offset;
    if (s->kind == SECONDS)
        *(double *)member = value;
    else if (s->kind == SIZE)
        *(int64_t *)member = (int64_t)value;
    else
        *(int *)member = (int)value;
}

/* Blank text leaves the setting as it is. */
static rlxResult_t parse(const setting *s, rlx_settings *settings, const char *given,
                         bool from_config)
{
    char text[RLX_SETTING_TEXT] = "";
    const char *start = skip_spaces(given);
    size_t length = strlen(start);
    while (length && isspace((unsigned char)start[length - 1]))
        length--;
    if (length == 0)
        return rlxSuccess;
    if (length >= sizeof text)
        return refuse(s, from_config, given);
    for (size_t i = 0; i < length; i++)
        text[i] = s->kind == WORD ? (char)tolower((unsigned char)start[i]) : start[i];

    double value;
    if (is_text(s))
        memcpy((char *)settings + s->offset, text, length + 1);
    else if (parse_number(s, text, &value))
        store_number(s, settings, value);
    else
        return refuse(s, from_config, given);
    return rlxSuccess;
}

/* What rlxSetSettingDefault has put in place of the table's defaults. A process that never calls
 * it never takes the lock, so its forked children cannot find that held. */
static struct {
    atomic_bool used;
    pthread_mutex_t lock;
    char texts[RLX_COUNT_OF(table)][RLX_SETTING_TEXT];
} defaults = {.lock = PTHREAD_MUTEX_INITIALIZER};

static rlxResult_t load_default(const setting *s, rlx_settings *settings)
{
    RLX_TRY(parse(s, settings, s->fallback, false));
    if (!atomic_load(&defaults.used))
        return rlxSuccess;
    pthread_mutex_lock(&defaults.lock);
    const rlxResult_t result = parse(s, settings, defaults.texts[s - table], false);
    pthread_mutex_unlock(&defaults.lock);
    return result;
}

static rlxResult_t load(const setting *s, rlx_settings *settings)
{
    const char *given = getenv(s->name);
    RLX_TRY(load_default(s, settings));
    return parse(s, settings, given ? given : "", false);
}

/* The settings of the log hold for the whole process, from the moment that they are read. */
static void apply(const setting *s, const rlx_settings *settings)
{
    if (s->kind == LEVEL)
        rlx_log_set_level((rlx_log_level)settings->debug);
    if (s->offset == offsetof(rlx_settings, debug_file))
        rlx_log_set_file(settings->debug_file);
}

rlxResult_t rlx_settings_set_default(const char *name, const char *value,
                                     rlxResult_t (*check)(const rlx_settings *))
{
    const setting *s = table, *end = table + RLX_COUNT_OF(table);
    rlx_settings trial = {.algo = "auto"};
    while (s < end && strcmp(s->name, name) != 0)
        s++;
    if (s == end)
        return RLX_REFUSE("rlxSetSettingDefault: \"%.64s\" is not a setting; rlx-info lists them",
                          name);
    value = skip_spaces(value ? value : "");
    RLX_TRY(parse(s, &trial, value, false));
    RLX_TRY(check(&trial));

    atomic_store(&defaults.used, true);
    pthread_mutex_lock(&defaults.lock);
    snprintf(defaults.texts[s - table], RLX_SETTING_TEXT, "%s", value);
    pthread_mutex_unlock(&defaults.lock);
    if ((s->kind == LEVEL || is_text(s)) && load(s, &trial) == rlxSuccess)
        apply(s, &trial);
    return rlxSuccess;
}

static void warn_of_unknown_names(void)
{
    for (char **entry = environ; entry && *entry; entry++) {
        const size_t length = strcspn(*entry, "=");
        /* UCX reads its own settings from RLX_UCX_*. */
        bool known = strncmp(*entry, "RLX_", 4) != 0 || strncmp(*entry, "RLX_UCX_", 8) == 0;
        FOR_EACH_SETTING(s)
        known |= strlen(s->name) == length && strncmp(*entry, s->name, length) == 0;
        if (!known)
            RLX_WARN("%.*s is not a setting and is ignored; rlx-info lists them", (int)length,
                     *entry);
    }
}

rlxResult_t rlx_settings_load(rlx_settings *settings)
{
    static pthread_once_t warned = PTHREAD_ONCE_INIT;

    rlx_reserve_standard_descriptors();
    *settings =
        (rlx_settings){.rank = -1, .nranks = -1, .gid_index = -1, .timeout_name = "RLX_TIMEOUT"};
    FOR_EACH_SETTING(s)
    {
        RLX_TRY(load(s, settings));
        apply(s, settings);
    }
    pthread_once(&warned, warn_of_unknown_names);
    return rlxSuccess;
}

static rlxResult_t configure(const setting *s, rlx_settings *settings, const void *field)
{
    if (is_text(s)) {
        const char *text = *(const char *const *)field;
        return parse(s, settings, text ? text : "", true);
    }
    const double value = load_number(s, field);
    if (value == RLX_CONFIG_UNDEF_INT || (s->later && value == 0))
        return rlxSuccess;
    if (s->kind == SECONDS && (value == RLX_WAIT_FOREVER || value == INFINITY)) {
        store_number(s, settings, INFINITY);
        return rlxSuccess;
    }
    if (!(value >= s->min && value <= s->max)) {
        char text[32];
        snprintf(text, sizeof text, "%.10g", value);
        return refuse(s, true, text);
    }
    store_number(s, settings, value);
    return rlxSuccess;
}

static rlxResult_t adopt_network(rlx_settings *settings, const rlxNet_t *given)
{
    RLX_TRY(rlx_sized_check("config", "network", given, RLX_FIRST_SIZE(given)));
    rlxNet_t *net = &settings->network;
    net->size = sizeof *net;
    rlx_sized_copy(net, given);
    if (!net->name || !net->open || !net->connect || !net->registerMemory || !net->send ||
        !net->progress || !net->close)
        return RLX_REFUSE("config.network needs a name, and all its functions from open to close");
    snprintf(settings->net, sizeof settings->net, "%s", net->name);
    return rlxSuccess;
}

rlxResult_t rlx_settings_configure(rlx_settings *settings, const rlxConfig_t *config)
{
    FOR_EACH_SETTING(s)
    {
        if (s->field)
            RLX_TRY(configure(s, settings, (const char *)config + s->field_offset));
    }
    if (config->timeout != RLX_CONFIG_UNDEF_INT)
        snprintf(settings->timeout_name, sizeof settings->timeout_name, "%s",
                 config->timeoutName ? config->timeoutName : "config.timeout");
    settings->id_is_public = config->idIsPublic != 0;
    if (config->net)
        settings->network = (rlxNet_t){0};
    settings->net_from_config |= config->net && *skip_spaces(config->net);
    return config->network ? adopt_network(settings, config->network) : rlxSuccess;
}

/* A text that is too long for its field ends in a hash of the whole. */
static void abridge(const char *text, char *field, size_t room)
{
    const size_t length = strlen(text), kept = room - sizeof "#12345678";
    if (length < room) {
        memcpy(field, text, length + 1);
        return;
    }
    memcpy(field, text, kept);
    snprintf(field + kept, room - kept, "#%08x", (unsigned)rlx_mix_bytes(0, text, length));
}

void rlx_settings_share(const rlx_settings *settings, rlx_shared_settings *shared)
{
    size_t i = 0;
    memset(shared, 0, sizeof *shared);
    FOR_EACH_SETTING(s)
    {
        const void *member = (const char *)settings + s->offset;
        if (s->shared && s->kind == TEXT) /* a file: each node may have its own name for it */
            snprintf(shared->values[i++], sizeof *shared->values, "%s",
                     *(const char *)member ? "a file" : "none");
        else if (s->shared && is_text(s))
            abridge(member, shared->values[i++], sizeof *shared->values);
        else if (s->shared)
            snprintf(shared->values[i++], sizeof *shared->values, "%.15g", load_number(s, member));
    }
}

rlxResult_t rlx_settings_compare(const rlx_shared_settings *a, int rank_a,
                                 const rlx_shared_settings *b, int rank_b)
{
    size_t i = 0;
    FOR_EACH_SETTING(s)
    {
        if (s->shared && memcmp(a->values[i], b->values[i], sizeof *a->values) != 0)
            return RLX_FAIL(
                rlxMismatch,
                "%s must be the same on all ranks, but rank %d has %.23s and rank %d has %.23s",
                s->name, rank_a, a->values[i], rank_b, b->values[i]);
        i += s->shared;
    }
    return rlxSuccess;
}

int rlx_settings_count(void) { return (int)RLX_COUNT_OF(table); }

rlxResult_t rlx_settings_describe(int index, rlxSettingInfo_t *info, rlx_settings *settings)
{
    const setting *s = &table[index];
    const char *given = getenv(s->name);

    info->name = s->name;
    info->configField = s->field;
    info->defaultValue = s->fallback;
    info->value = given && s->kind == SECRET ? "(set)" : given;
    info->help = s->help;
    describe_values(s, info->accepts, sizeof info->accepts);
    return load(s, settings);
}

/* Every setting, from one table: the environment, rlxConfig_t and the documentation. The public
 * entry points call this, on any thread, and have the planner and the registry of networks check
 * the names in RLX_ALGO and RLX_NET. A private lock guards the defaults that a program has set. */
#pragma once

#include <rlx/info.h>
#include <rlx/net.h>
#include <stdbool.h>

#define RLX_MAX_RANKS 32768
#define RLX_MAX_NODE_RANKS 1024
#define RLX_DEVICE_AUTO (-2)
#define RLX_SETTING_TEXT 256

typedef struct {
    int debug; /* an rlx_log_level */
    int device;
    int reproducible;
    int max_ctas;
    int p2p_disable;
    int zero_copy;
    int graph_mixing;
    int multicast, gpudirect;
    int encrypt;
    int replace_gloo; /* only the Python package acts on it */
    int64_t host_bytes, device_bytes, work_bytes, net_bytes, heap_bytes;
    int rank, nranks;          /* -1 if unset */
    int gid_index;             /* the same */
    double timeout, heartbeat; /* INFINITY for never */
    rlxNet_t network;          /* the caller's own, or all zeros */
    bool net_from_config;      /* config.net has set `net`, for messages */
    bool id_is_public;         /* config.idIsPublic */
    char timeout_name[64];     /* what set the timeout, for messages */
    char net[RLX_SETTING_TEXT];
    char debug_file[RLX_SETTING_TEXT];
    char trace[RLX_SETTING_TEXT];
    char algo[RLX_SETTING_TEXT];
    char tune_file[RLX_SETTING_TEXT];
    char ifname[RLX_SETTING_TEXT];
    char hca[RLX_SETTING_TEXT];
    char hostid[RLX_SETTING_TEXT];
    char comm_id[RLX_SETTING_TEXT];
    char secret[RLX_SETTING_TEXT];
} rlx_settings;

/* Reads the environment over the defaults, and sets the log level. */
rlxResult_t rlx_settings_load(rlx_settings *settings);

/* Overrides settings with the fields that `config` has set. It has this library's size. */
rlxResult_t rlx_settings_configure(rlx_settings *settings, const rlxConfig_t *config);

/* The settings that shape schedules and links, which all ranks must share. */
typedef struct {
    char values[16][24];
} rlx_shared_settings;

void rlx_settings_share(const rlx_settings *settings, rlx_shared_settings *shared);
rlxResult_t rlx_settings_compare(const rlx_shared_settings *a, int rank_a,
                                 const rlx_shared_settings *b, int rank_b);

/* `check` sees the new value, among blank ones, and can refuse it. */
rlxResult_t rlx_settings_set_default(const char *name, const char *value,
                                     rlxResult_t (*check)(const rlx_settings *));

int rlx_settings_count(void);

/* Fills in `info`, then loads that one setting into `settings`. */
rlxResult_t rlx_settings_describe(int index, rlxSettingInfo_t *info, rlx_settings *settings);

/* Parses a whole number, with spaces around it or none. */
bool rlx_parse_int(const char *text, int *value);

/* Digits with an optional point; strtod would follow the locale, and take "nan" and "0x". */
bool rlx_parse_decimal(const char *text, double *value, const char **rest);

/* Such a number with an optional unit, as in 64K or 4MiB. */
bool rlx_parse_size(const char *text, double *bytes);

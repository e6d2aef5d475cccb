#include "transport/machine/ports.h"

#include "base/settings.h"

#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define ADAPTERS "/sys/class/infiniband/"
#define VERBS "/sys/class/infiniband_verbs/"

/* Whether the file has `wanted` as a word. */
static bool file_says(const char *path, const char *wanted)
{
    char word[72];
    bool found = false;
    FILE *file = fopen(path, "re");
    while (file && !found && fscanf(file, "%71s", word) == 1)
        found = strcmp(word, wanted) == 0;
    if (file)
        fclose(file);
    return found;
}

/* A container sees the host's adapters in sysfs, even if it was not given their devices. */
static bool can_open(const char *adapter, char why[RLX_MESSAGE_BYTES])
{
    char device[64] = "", name[32];
    glob_t names = {0};
    glob(VERBS "uverbs*/ibdev", 0, NULL, &names);
    for (size_t i = 0; i < names.gl_pathc; i++)
        if (file_says(names.gl_pathv[i], adapter) &&
            sscanf(names.gl_pathv[i], VERBS "%31[^/]", name) == 1)
            snprintf(device, sizeof device, "/dev/infiniband/%s", name);
    globfree(&names);

    const int fd = *device ? open(device, O_RDWR | O_CLOEXEC) : -1;
    if (fd >= 0)
        close(fd);
    else if (*device)
        snprintf(why, RLX_MESSAGE_BYTES,
                 "cannot open %s for %s: %m; a container needs to be given /dev/infiniband", device,
                 adapter);
    else
        snprintf(why, RLX_MESSAGE_BYTES, "%s has no verbs device; load the ib_uverbs module",
                 adapter);
    return fd >= 0;
}

/* `list` is written as RLX_IB_HCA. NCCL's entries may have further fields after the port. */
static bool is_allowed(const char *adapter, const char *port, const char *list)
{
    const bool excludes = *list == '^', is_exact = list[excludes] == '=';
    bool is_listed = false;
    if (!*list)
        return true;
    for (list += excludes + is_exact; *(list += strspn(list, ", ")); list += strcspn(list, ", ")) {
        const size_t length = strcspn(list, ":, ");
        const long wanted = list[length] == ':' ? strtol(list + length + 1, NULL, 10) : 0;
        is_listed |= strncmp(adapter, list, length) == 0 && !(is_exact && adapter[length]) &&
                     (wanted <= 0 || wanted == strtol(port, NULL, 10));
    }
    return is_listed != excludes;
}

bool rlx_rdma_list_ports(rlx_net_devices *ports, char why[RLX_MESSAGE_BYTES])
{
    char reason[RLX_MESSAGE_BYTES] = "none of its ports is up";
    glob_t states;
    rlx_settings settings;
    bool is_any_allowed = false;
    ports->count = 0;
    if (glob(ADAPTERS "*/ports/*/state", 0, NULL, &states) != 0)
        return false;
    if (rlx_settings_load(&settings) != rlxSuccess)
        *settings.hca = '\0';
    for (size_t i = 0; i < states.gl_pathc && ports->count < RLX_MAX_NET_DEVICES; i++) {
        char adapter[64], port[4];
        if (sscanf(states.gl_pathv[i], ADAPTERS "%63[^/]/ports/%3[0-9]", adapter, port) != 2 ||
            !is_allowed(adapter, port, settings.hca))
            continue;
        is_any_allowed = true;
        if (file_says(states.gl_pathv[i], "ACTIVE") && can_open(adapter, reason))
            snprintf(ports->names[ports->count++].text, sizeof(rlx_device_name), "%s:%s", adapter,
                     port);
    }
    globfree(&states);
    if (!is_any_allowed)
        snprintf(reason, sizeof reason, "RLX_IB_HCA is %s, which allows none of its ports",
                 settings.hca);
    if (why)
        memcpy(why, reason, sizeof reason);
    return !ports->count;
}

/* `driver` is a line of the card's uevent file. */
static bool has_driver(const rlx_device_name *port, const char *driver)
{
    char path[128];
    snprintf(path, sizeof path, ADAPTERS "%.*s/device/uevent", (int)strcspn(port->text, ":"),
             port->text);
    return file_says(path, driver);
}

bool rlx_rdma_port_is_mlx5(const rlx_device_name *port)
{
    return has_driver(port, "DRIVER=mlx5_core");
}

const char *rlx_fabric_find_provider(void)
{
    rlx_net_devices ports;
    if (access("/sys/class/cxi/cxi0", F_OK) == 0)
        return "cxi";
    rlx_rdma_list_ports(&ports, NULL);
    for (int i = 0; i < ports.count; i++)
        if (has_driver(&ports.names[i], "DRIVER=efa"))
            return "efa";
    return NULL;
}

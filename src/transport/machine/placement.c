#include "transport/machine/placement.h"

#include "base/error.h"
#include "transport/machine/ports.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

rlx_affinity rlx_affinity_here(int64_t gpu)
{
    rlx_affinity here = {.gpu = gpu};
    sched_getaffinity(0, sizeof here.cores, &here.cores);
    return here;
}

bool rlx_affinity_is_narrow(const rlx_affinity *at)
{
    return at->gpu != RLX_NO_PCI || CPU_COUNT(&at->cores) < sysconf(_SC_NPROCESSORS_ONLN);
}

rlx_placement rlx_placement_anywhere(const rlx_affinity *at)
{
    return (rlx_placement){
        {RLX_NO_PART, RLX_NO_PART}, .numa = {RLX_ANY_NUMA, RLX_ANY_NUMA}, .proxy_cores = at->cores};
}

/* The part that has the rank's GPU, or else its cores. */
static int find_part(const rlx_machine *m, const rlx_affinity *at)
{
    const int gpu = rlx_machine_find_gpu(m, at->gpu);
    return gpu != RLX_NO_PART ? gpu : rlx_machine_find_cores(m, &at->cores);
}

void rlx_placement_locate(rlx_placement *p, const rlx_machine *m, const rlx_affinity *at)
{
    p->parts[rlxMemHost] = rlx_machine_find_cores(m, &at->cores);
    p->parts[rlxMemDevice] = find_part(m, at);
    p->binds = m->is_real;
    for (int i = 0, part = p->parts[rlxMemHost]; i < RLX_DOMAINS && part != RLX_NO_PART; i++) {
        p->domains[i] = part;
        part = m->parts.at[part].parent;
    }

    const rlx_part *of_cores = rlx_machine_home(m, p->parts[rlxMemHost]),
                   *of_gpu = rlx_machine_home(m, p->parts[rlxMemDevice]);
    if (of_cores)
        p->numa[rlxMemHost] = of_cores->numa;
    if (!of_gpu)
        return;
    cpu_set_t near;
    CPU_AND(&near, &at->cores, &of_gpu->cores);
    p->numa[rlxMemDevice] = of_gpu->numa;
    if (p->binds && CPU_COUNT(&near))
        p->proxy_cores = near;
}

static bool has_several(const rlx_net_devices *devices)
{
    for (int i = 1; i < devices->count; i++)
        if (strcmp(devices->names[i].text, devices->names[0].text) != 0)
            return true;
    return false;
}

static rlx_device_name choose(const int *parts, int count, const rlx_net_devices *devices)
{
    const int index =
        rlx_machine_choose(rlx_this_machine(true), parts[count - 1], parts, count - 1, devices);
    return index < 0 ? (rlx_device_name){""} : devices->names[index];
}

static void list_nearest_ports(rlx_placement *p, const int *parts, int count,
                               const rlx_net_devices *ports)
{
    int nearest[RLX_MAX_NET_DEVICES];
    const int found = rlx_machine_list_nearest(rlx_this_machine(true), parts[count - 1], parts,
                                               count - 1, ports, nearest);
    size_t used = 0;
    for (int i = 0; i < found && used + sizeof(rlx_device_name) < sizeof p->ports; i++)
        used += sprintf(p->ports + used, "%s%s", i ? "," : "", ports->names[nearest[i]].text);
}

rlxResult_t rlx_placement_choose_devices(rlx_placement *p, const rlx_affinity *ranks, int count,
                                         const char *allowed_interfaces)
{
    rlx_address address;
    rlx_net_devices interfaces, ports;
    RLX_TRY(rlx_net_list_interfaces(allowed_interfaces, &address, &interfaces));
    rlx_rdma_list_ports(&ports, NULL);
    if (!has_several(&interfaces) && !has_several(&ports))
        return rlxSuccess;

    int *parts = malloc(count * sizeof *parts);
    if (!parts)
        return RLX_NO_MEMORY("the list of ranks");
    for (int i = 0; i < count; i++)
        parts[i] = find_part(rlx_this_machine(true), &ranks[i]);
    p->interface = choose(parts, count, &interfaces);
    p->port = choose(parts, count, &ports);
    list_nearest_ports(p, parts, count, &ports);
    free(parts);
    return rlxSuccess;
}

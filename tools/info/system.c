#include "print.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

static void print_build(void)
{
    printf("Build\n");
    for (const char *line = rlxGetBuildInfo(); *line;) {
        const size_t length = strcspn(line, "\n");
        printf("  %.*s\n", (int)length, line);
        line += length + (line[length] == '\n');
    }
}

static rlxResult_t print_devices(void)
{
    int count = 0;
    rlxResult_t result = rlxGetDeviceCount(&count);

    printf("\nDevices\n");
    if (result == rlxSuccess && count == 0)
        printf("  none: %s\n", rlxGetLastError(NULL));
    for (int i = 0; i < count && result == rlxSuccess; i++) {
        rlxDeviceInfo_t info = {.size = sizeof info};
        result = rlxGetDeviceInfo(i, &info);
        if (result == rlxSuccess)
            printf("  %d: %s, sm_%d%d, %d multiprocessors, %zu MiB\n", i, info.name,
                   info.computeMajor, info.computeMinor, info.multiprocessors,
                   info.memoryBytes >> 20);
    }
    return result;
}

static void print_placement(const rlxPlacement_t *p)
{
    if (p->numaNode < 0)
        printf("any NUMA node");
    else
        printf("NUMA node %d", p->numaNode);
    printf(", interface %s, RDMA port %s, ring position %d\n",
           *p->interfaceName ? p->interfaceName : "any", *p->rdmaPort ? p->rdmaPort : "any",
           p->position);
}

/* A bad setting is left for the list of settings to refuse. */
static void print_topology(void)
{
    rlxPlacement_t p = {.size = sizeof p};
    int count = 0;

    printf("\nTopology\n");
    const bool placed = rlxGetPlacement(RLX_DEVICE_NONE, &p) == rlxSuccess;
    if (!placed || p.position < 0) {
        printf("  none: %s\n", placed ? p.source : rlxGetLastError(NULL));
        return;
    }
    printf("  from %s\n  these cores: ", p.source);
    print_placement(&p);
    rlxGetDeviceCount(&count);
    for (int i = 0; i < count && rlxGetPlacement(i, &p) == rlxSuccess; i++) {
        printf("  GPU %d: ", i);
        print_placement(&p);
    }
}

static rlxResult_t print_networks(void)
{
    static const char *const loaded[] = {"ucx", "ofi"};
    rlxResult_t result = rlxSuccess;

    printf("\nNetworks\n  tcp\n");
    for (size_t i = 0; result == rlxSuccess && i < sizeof loaded / sizeof *loaded; i++) {
        const char *version = "";
        result = rlxGetNetVersion(loaded[i], &version);
        printf("  %s%s: %s\n", *version ? "" : "no ", loaded[i],
               *version ? version : rlxGetLastError(NULL));
    }
    return result;
}

static void print_algorithms(void)
{
    printf("\nAlgorithms\n");
    for (rlxCollective_t c = 0; rlxGetCollectiveName(c); c++) {
        printf("  %s:", rlxGetCollectiveName(c));
        for (int i = 0; rlxGetAlgorithmName(c, i); i++)
            printf(" %s", rlxGetAlgorithmName(c, i));
        printf("\n");
    }
}

rlxResult_t print_system(void)
{
    print_build();
    print_algorithms();
    print_topology();
    const rlxResult_t result = print_networks();
    return result == rlxSuccess ? print_devices() : result;
}

/* A GPU's NVLinks and its PCIe link, as NVML reports them. NVML is loaded at run time, by the first
 * call. Any thread may call this. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define RLX_MAX_NVLINKS 36

typedef struct {
    double pcie;                   /* GB/s in each direction */
    int to_switches, to_gpus;      /* how many NVLinks lead there */
    int64_t gpus[RLX_MAX_NVLINKS]; /* the rlx_pci_address() at the end of each of the latter */
} rlx_gpu_ports;

/* Returns false if there is no NVML, or it does not know the GPU at that rlx_pci_address(). */
bool rlx_nvml_read(int64_t pci, rlx_gpu_ports *ports);

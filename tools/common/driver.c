#include "driver.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

struct driver_functions cu;

static bool resolve(void *library, const char *symbol, void *function)
{
    void *address = dlsym(library, symbol);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

static rlxResult_t report_loader(void)
{
    char message[512];
    snprintf(message, sizeof message, "cannot load the CUDA driver: %s", dlerror());
    return rlxSetLastError(rlxUnhandledCudaError, message);
}

rlxResult_t driver_load(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    bool complete = library != NULL;
#define X(name, suffix, ...) complete = complete && resolve(library, "cu" #name suffix, &cu.name);
    DRIVER_FUNCTIONS(X)
#undef X
    return complete ? DRIVER_CALL(Init, 0) : report_loader();
}

rlxResult_t driver_check(int status, const char *function)
{
    const char *name = NULL;
    char message[128];

    if (status == 0)
        return rlxSuccess;
    cu.GetErrorName(status, &name);
    snprintf(message, sizeof message, "%s failed: %s (%d)", function, name ? name : "unknown error",
             status);
    return rlxSetLastError(rlxUnhandledCudaError, message);
}

/* The suite on UCX, and what loading it must leave alone. */
#include "rig.h"

#include "transport/net/builtin.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const int signals[] = {SIGHUP, SIGSEGV, SIGBUS, SIGILL, SIGFPE};
static struct sigaction before[RLX_COUNT_OF(signals)];

static void signals_stay_the_programs(void)
{
    open_end(0, 1, 1);
    for (size_t i = 0; i < RLX_COUNT_OF(signals); i++) {
        struct sigaction now;
        CHECK(sigaction(signals[i], NULL, &now) == 0 && now.sa_handler == before[i].sa_handler);
    }
}

static void the_users_settings_come_first(void)
{
    const rlxNetSetup_t setup = {.size = sizeof setup, .nranks = 1, .interfaces = "lo"};
    const void *address;
    size_t address_bytes;
    void *instance;

    setenv("RLX_UCX_NET_DEVICES", "absent0", 1);
    CHECK(tested->open(NULL, &setup, &instance, &address, &address_bytes) == rlxSystemError);
    CHECK(strstr(rlxGetLastError(NULL), "absent0") && strstr(rlxGetLastError(NULL), "RLX_NET=tcp"));
    unsetenv("RLX_UCX_NET_DEVICES");
}

int main(int argc, char **argv)
{
    const test_case cases[] = {CASE(signals_stay_the_programs),
                               CASE(the_users_settings_come_first)};
    const char *why;

    for (size_t i = 0; i < RLX_COUNT_OF(signals); i++)
        sigaction(signals[i], NULL, &before[i]);
    if (!(tested = rlx_net_ucx(&why))) {
        printf("skipped: %s\n", why);
        return strstr(why, "RLX_NET=tcp") && !strstr(why, "lacks") ? 77 : 1;
    }
    fprintf(stderr, "UCX %s\n", rlx_net_ucx_version());
    run_suite(true, argc, argv);
    run_cases(cases, RLX_COUNT_OF(cases), argc, argv);
    return 0;
}

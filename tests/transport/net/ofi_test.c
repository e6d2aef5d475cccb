/* The suite on libfabric, and what is particular to it. FI_PROVIDER may name a provider. */
#include "net/rig.h"

#include "transport/net/registry.h"
#ifdef RLX_HAVE_OFI
#include "transport/net/ofi/ofi.h"
#endif

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct sigaction before[NSIG];

/* Debian's "net" provider leaks a little for each endpoint. */
/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
const char *__lsan_default_suppressions(void) { return "leak:libfabric.so"; }

TEST(signals_stay_the_programs)
{
    open_end(0, 1, 1);
    for (int number = 1; number <= SIGTERM; number++) {
        struct sigaction now;
        CHECK(sigaction(number, NULL, &now) == 0 && now.sa_handler == before[number].sa_handler);
    }
}

#ifdef RLX_HAVE_OFI
static end *a, *b;

static rlx_ofi *open_pair(void)
{
    a = open_end(0, 2, 1);
    b = open_end(1, 2, 1);
    connect_to(a, b);
    return a->instance;
}

TEST(a_recorded_packet_is_dropped)
{
    const rlx_ofi *sender = open_pair();
    send_to(a, 1, 1, 0);
    AWAIT(b->received && a->sent);

    rlx_ofi_packet packet = sender->free_transfers->packet;
    CHECK(sender->free_transfers->op == RLX_OFI_SEND_PACKET && packet.serial == 0);
    rlx_ofi_read_packet(b->instance, (const char *)&packet, sizeof packet);
    packet.serial++;
    rlx_ofi_read_packet(b->instance, (const char *)&packet, sizeof packet);
    CHECK(b->begun == 1);
    send_to(a, 1, 2, 8);
    AWAIT(b->received == 2);
}

TEST(a_provider_without_a_descriptor_is_polled)
{
    rlx_ofi *ofi = open_pair();
    ofi->can_wake = false;
    CHECK(poll(&(struct pollfd){tested->arm(ofi), .events = POLLIN}, 1, 60000) == 1);
}

static bool has_get(void) { return tested->get; }

/* The provider is made to seem stricter than it is. */
TEST(transfers_are_cut_to_the_limit_and_their_memory_is_registered, .applies = has_get)
{
    enum { BYTES = 100001, LIMIT = 3 * RLX_OFI_SLOT_BYTES };
    static char there[BYTES], here[BYTES];
    rlx_ofi *both[] = {open_pair(), b->instance};
    const void *key;
    size_t key_bytes;
    void *region, *remote;
    for (int i = 0; i < 2; i++) {
        both[i]->info->ep_attr->max_msg_size = LIMIT;
        both[i]->info->domain_attr->mr_mode |= FI_MR_LOCAL;
    }
    OK(tested->registerMemory(b->instance, there, BYTES, &region, &key, &key_bytes));
    OK(tested->importKey(a->instance, 1, key, key_bytes, &remote));
    const uint64_t registered[] = {both[0]->keys_made, both[1]->keys_made};

    send_to(a, 1, 1, BYTES);
    fill(here, BYTES, 2);
    OK(tested->put(a->instance, 1, remote, (uintptr_t)there,
                   &(rlxNetBuffer_t){here, BYTES, NULL, make_token(a)}));
    OK(tested->flush(a->instance, 1, make_token(a)));
    AWAIT(a->sent == 3 && b->received);
    CHECK(is_filled(there, BYTES, 2));
    fill(there, BYTES, 3);
    OK(tested->get(a->instance, 1, remote, (uintptr_t)there,
                   &(rlxNetBuffer_t){here, BYTES, NULL, make_token(a)}));
    AWAIT(a->sent == 4);
    CHECK(is_filled(here, BYTES, 3));
    CHECK(both[0]->keys_made == registered[0] + 3 && both[1]->keys_made == registered[1] + 1);
}

TEST(an_error_names_the_provider_and_its_cause, .applies = has_get)
{
    const rlx_ofi *ofi = open_pair();
    char byte;
    rlx_ofi_key wrong = {.key = 12345};
    OK(tested->get(a->instance, 1, &wrong, 0, &(rlxNetBuffer_t){&byte, 1, NULL, make_token(a)}));
    AWAIT(a->losses);
    CHECK(!a->sent && strstr(a->reason, ofi->info->fabric_attr->prov_name) &&
          strstr(a->reason, rlx_fi.strerror(ofi->peers[1]->error)));
}
#endif

int main(int argc, char **argv)
{
    for (int number = 1; number <= SIGTERM; number++)
        sigaction(number, NULL, &before[number]);

    const rlx_loaded_net ofi = rlx_net_load_ofi();
    if (!(tested = ofi.api)) {
        printf("skipped: %s\n", ofi.why);
        return strstr(ofi.why, "no provider") ? 1 : SKIPPED;
    }
    fprintf(stderr, "libfabric %s\n", ofi.version);
    can_only_nap = strstr(ofi.version, " net");
    run_suite(true, argc, argv);
    run_tests_of(__FILE__, argc, argv);
    return 0;
}

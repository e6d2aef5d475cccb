/* Accepts connections, and lets through only those that open with a greeting that holds the secret.
 * Others are dropped, and one that stays silent delays nobody. */
#ifndef RLX_TRANSPORT_CONTROL_LISTENER_H
#define RLX_TRANSPORT_CONTROL_LISTENER_H

#include "base/error.h"
#include "transport/control/address.h"

typedef struct {
    uint8_t bytes[16];
} rlx_secret;

typedef enum {
    RLX_GREET_HELLO,   /* rank to root: I am here, at `address` */
    RLX_GREET_REFUSED, /* rank to root: my init call was refused, for `error` */
    RLX_GREET_VERDICT, /* root to rank: `error`, or else all are here and your parent is at
                          `address` */
    RLX_GREET_CHILD    /* rank to its parent in the tree */
} rlx_greeting_kind;

typedef struct {
    rlx_secret secret;
    int32_t version;
    uint32_t kind;
    int32_t rank, nranks;
    uint64_t process;
    double timeout;
    rlx_address address;
    rlx_error error;
} rlx_greeting;

typedef struct rlx_listener rlx_listener;

/* Listens on the endpoints of `address` and, if it names a node, on a local socket. Fills in the
 * name, and the ports that were 0. */
rlxResult_t rlx_listener_open(rlx_address *address, const rlx_secret *secret,
                              rlx_listener **listener);
void rlx_listener_close(rlx_listener *listener);

/* Waits for the next greeting; the caller owns `fd`. Returns 0 or an errno value. */
int rlx_listener_accept(rlx_listener *listener, double deadline, rlx_greeting *greeting, int *fd);

/* Connects and sends a greeting; the caller owns `fd`. Returns 0 or an errno value. */
int rlx_greet(const rlx_address *to, uint64_t node, const rlx_greeting *greeting, double deadline,
              int *fd);

#endif

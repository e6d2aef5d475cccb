/* How a connection opens. The secret itself is never sent.
 *
 *   caller:   a random number, and a proof of the secret over it
 *   listener: a random challenge, and a proof over both numbers
 *   both:     a TLS handshake, if the secret encrypts and the socket is not a local one
 *   caller:   the handshake's fields, and a proof over them and both numbers
 *
 * So a caller knows the right listener from a wrong one, and what either has sent is of no use on
 * another connection. Local sockets are no different, so the ranks may belong to any users. These
 * steps, the packet's size and its first fields are the same in every version, so that two
 * versions can tell each other apart. dial.c and listener.c run the steps. These functions keep no
 * state, so any thread may call them. */
#pragma once

#include "base/error.h"
#include "transport/socket/address.h"

typedef struct {
    uint8_t bytes[16];
    uint64_t encrypts; /* 1 or 0: its connections between nodes use TLS; see encryption.h */
} rlx_secret;

typedef enum {
    RLX_HANDSHAKE_HELLO, /* rank to root: I am here, at `address`; `error` is what has gone wrong */
    RLX_HANDSHAKE_REFUSED,  /* rank to root: my init call was refused, for `error` */
    RLX_HANDSHAKE_DISMISS,  /* to a root: you are not needed, or if ranks have come, `error` */
    RLX_HANDSHAKE_WAIT,     /* to a root, which ignores it: are you there? */
    RLX_HANDSHAKE_CHILD,    /* rank to its parent in the tree */
    RLX_HANDSHAKE_WATCHDOG, /* between ranks, after the bootstrap */
    RLX_HANDSHAKE_REPLACE,  /* to a root, from its own process: if you have failed, make way */
    RLX_HANDSHAKE_DATA      /* between ranks, for the TCP network */
} rlx_handshake_kind;

/* What a hello to the root has beyond other handshakes. */
typedef struct {
    uint64_t nonce; /* of the root that has admitted the rank, or 0 */
    double heartbeat;
    int32_t name, name_limit; /* see rlx_bootstrap_name(), which stays below the limit */
    uint32_t stage;           /* rank 0 asks the root to go on to this one */
    uint8_t on_network;       /* the rank listens on the network */
    uint8_t watched;          /* a parent communicator's watchdog finds silent ranks */
} rlx_join_state;

typedef struct {
    rlx_secret secret; /* the listener's; the proof takes its place on the wire */
    int32_t version;
    uint32_t kind;
    int32_t rank, nranks;
    uint64_t process;
    double timeout;
    rlx_error error;
    rlx_address address;
    rlx_join_state join;
    uint64_t payload[4]; /* means what `kind` says */
} rlx_handshake;

typedef struct {
    uint64_t number, proof;
} rlx_token;

/* All that a caller sends. */
typedef struct {
    rlx_token opening;
    struct {
        uint64_t proof, zero;
        uint8_t fields[1008]; /* the handshake's, from `version` on */
    } body;
} rlx_handshake_packet;

#define RLX_HANDSHAKE_FIELD_BYTES (sizeof(rlx_handshake) - offsetof(rlx_handshake, version))
_Static_assert(RLX_HANDSHAKE_FIELD_BYTES <= 1008, "a packet's size is fixed");

/* An encrypting caller's random number begins with these 16 bits, and no other caller's does. So a
 * root that does not encrypt loads OpenSSL only for such a caller. */
#define RLX_ENCRYPTING_MARK 0x544cULL

static inline bool rlx_opening_is_marked(uint64_t number)
{
    return number >> 48 == RLX_ENCRYPTING_MARK;
}

static inline uint64_t rlx_opening_number(uint64_t random, bool encrypts)
{
    if (encrypts)
        return RLX_ENCRYPTING_MARK << 48 | random >> 16;
    return rlx_opening_is_marked(random) ? ~random : random;
}

/* The key of the proofs. A caller that knows the listener's `name` gets a key which no other
 * listener accepts, even with the same secret. One that does not know it passes 0. */
rlx_secret rlx_handshake_key(const rlx_secret *secret, uint64_t name);

uint64_t rlx_prove_opening(const rlx_secret *secret, uint64_t number);
uint64_t rlx_prove_challenge(const rlx_secret *secret, uint64_t number, uint64_t challenge);
uint64_t rlx_prove_packet(const rlx_secret *secret, const rlx_handshake_packet *packet,
                          uint64_t challenge);

/* SipHash-2-4. */
uint64_t rlx_keyed_hash(const rlx_secret *secret, const void *data, size_t bytes);

/* A secret for one purpose, which tells nothing of `secret` or of any other that comes from it.
 * It encrypts if `secret` does. */
rlx_secret rlx_secret_derive(const rlx_secret *secret, const char *purpose, uint64_t nonce);

/* Makes an error that came from another process safe to use, among `nranks` ranks. */
void rlx_error_bound(rlx_error *error, int nranks);

/* Words the error `own`, which `rank` had in `stage`, for the other ranks. An error that is already
 * about other ranks stays as it is. */
rlx_error rlx_error_for_others(const rlx_error *own, int rank, const char *stage);

/* Reports that the others have declared this rank lost for its silence. The error blames no
 * rank. */
rlxResult_t rlx_error_report_given_up(int rank);

/* Logs another rank's error, and makes it this thread's, which works for `rank`. */
rlxResult_t rlx_error_pass_on(const rlx_error *error, int rank);

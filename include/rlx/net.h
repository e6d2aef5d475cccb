/* The interface between rlx and a network, for a site that brings its own: set `config.network`.
 *
 * A network carries messages, each a fixed header and any number of bytes. It loses and repeats
 * none, but need not keep their order. rlx does its own flow control, and has a place for every
 * message at the moment when it arrives. All memory is host memory, unless the network offers
 * registerMemoryOfKind().
 *
 * rlx opens any number of instances for a rank, at any time in a communicator's life: today one
 * each for host calls, GPU calls and one-sided calls. One thread at a time uses an instance, though
 * not always the same thread. Only close() may wait. While the program is in no call, a thread of
 * rlx's own calls progress().
 *
 * A rank may end as soon as its call has returned. So rlx has the receiver acknowledge each
 * message, unless the network offers drain().
 *
 * A function that fails says why with rlxSetLastError(). The instance is then only closed. */
#ifndef RLX_NET_H
#define RLX_NET_H

#include <rlx/rlx.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RLX_NET_HEADER_BYTES 64
#define RLX_NET_MAX_ADDRESS_BYTES 16384
#define RLX_NET_MAX_MESSAGE_BYTES (1 << 30)

/** The bytes of one transfer. They are the network's until it reports `token` as done. */
typedef struct {
    void *data;
    size_t bytes;
    void *region; /**< From registerMemory() if they lie in such memory, or else NULL. */
    void *token;
} rlxNetBuffer_t;

/** What rlx gives to open(). It lasts until the instance is closed.
 *
 * The first three callbacks may be called from inside any of the instance's functions but open()
 * and close(), and call none of those themselves. */
typedef struct {
    size_t size;
    int rank, nranks;
    const char *interfaces;   /**< RLX_SOCKET_IFNAME, or "". */
    unsigned char secret[16]; /**< The same on all ranks of this instance, and known to no other. */
    void *user;

    /** A message of `bytes` is arriving from `peer`, perhaps one that connect() was never called
     * for. rlx fills in where it goes; the network puts it there and calls done(), even for 0
     * bytes. `header` need not be aligned. A result other than 0 rejects the message: the network
     * then drops it, or the whole connection. */
    int (*receive)(void *user, int peer, const void *header, size_t bytes, rlxNetBuffer_t *buffer);

    void (*done)(void *user, void *token);

    /** Nothing more will pass to or from `peer`, which may simply have finished. Its unfinished
     * transfers are never done, and their buffers are rlx's again. `status` is the network's own
     * code for it, such as an errno.
     * A network need not notice every death: rlx watches its ranks by itself. Once a peer has left,
     * rlx takes back the bytes of the sends that it acknowledged. If its process has ended, rlx
     * takes back the rest a quarter of a second later. */
    void (*lost)(void *user, int peer, int status, const char *reason);

    /** For close() to ask while it waits: not 0 once the job has failed. It may be NULL. */
    int (*abandoned)(void *user);

    /** The interface and the RDMA port ("mlx5_0:1") that the machine's topology suggests for this
     * rank. Either is NULL if none is better than the rest. */
    const char *nearInterface, *nearPort;

    /** An outage of fewer seconds than this must not lead to lost(), even while connecting. */
    double outageSeconds;

    /** Not 0 once `peer` has left the job, so that trying to reach it is of no use. It may be NULL.
     */
    int (*hasLeft)(void *user, int peer);

    /** Not 0 if all that the instance sends must be encrypted and authenticated (RLX_ENCRYPT).
     * `secret` then serves as a pre-shared key, and must not be sent. Bytes that were changed on
     * the way are reported by lost(), with the status EBADMSG. */
    int64_t encrypt;

    /** `nearPort`, and then the other RDMA ports that are as near, with commas between; or NULL. */
    const char *nearPorts;

    /** The furthest kind of memory that the instance will be given: an rlxMemKind_t. */
    int64_t memoryKind;
} rlxNetSetup_t;

/** rlx keeps a copy. It ignores what a later release has added, which is therefore all optional. */
struct rlxNet {
    size_t size;
    const char *name; /**< Ranks compare it at init. */
    void *context;    /**< For open(). */

    /** Make an instance, and say how other ranks reach it. The address lasts as long as it does. */
    rlxResult_t (*open)(void *context, const rlxNetSetup_t *setup, void **net, const void **address,
                        size_t *addressBytes);

    /** Start to reach `peer`, whether or not it does the same. rlx calls this once, before it first
     * sends there. The address lasts as long as the instance, and may have zeros added. */
    rlxResult_t (*connect)(void *net, int peer, const void *address, size_t addressBytes);

    /** Prepare memory for many transfers, until close(). `key` is what a peer needs for put() and
     * get(), and has 0 bytes without those. */
    rlxResult_t (*registerMemory)(void *net, void *data, size_t bytes, void **region,
                                  const void **key, size_t *keyBytes);

    /** Queue a message, even if the connection is not ready. The header too is the network's until
     * the send is done, which means that it will arrive without any more than an occasional call of
     * progress(). */
    rlxResult_t (*send)(void *net, int peer, const void *header, const rlxNetBuffer_t *buffer);

    /** Advance all transfers. Sets `*moved` to 1 if any bytes moved, and else leaves it. */
    rlxResult_t (*progress)(void *net, int *moved);

    /** For at most `seconds`, and unless abandoned(), wait until the sends that are done can no
     * longer be lost. Then drop everything else; no buffer is touched after this returns. */
    void (*close)(void *net, double seconds);

    /* The rest may be NULL. */

    /** Returns a descriptor that becomes readable when progress() has something to do, or -1 if it
     * has already. Without this, a waiting rank takes short naps. */
    int (*arm)(void *net);

    /** One-sided access to a connected peer's registered memory, by the address that it has there.
     * An imported key lasts until close(). A put is done when its source may be reused, and a flush
     * when all earlier puts to `peer` have landed. The target may have to call progress().
     * get() alone may be NULL. */
    rlxResult_t (*importKey)(void *net, int peer, const void *key, size_t keyBytes, void **remote);
    rlxResult_t (*put)(void *net, int peer, void *remote, uint64_t to, const rlxNetBuffer_t *from);
    rlxResult_t (*get)(void *net, int peer, void *remote, uint64_t from, const rlxNetBuffer_t *to);
    rlxResult_t (*flush)(void *net, int peer, void *token);

    /** `peer` has left the job: deliver all that it sent, and then call lost().
     *
     * A network with this function promises what a kernel's TCP does, and is spared most
     * acknowledgements. It calls done() for a peer's messages in the order of their sends. A send
     * that is done arrives even if the process ends at once, as long as the process has received
     * all that the peer sends it. */
    void (*drain)(void *net, int peer);

    /** Not 0 if the network obeys the setup's `encrypt`. Otherwise a job that encrypts refuses it.
     */
    int64_t canEncrypt;

    /** As registerMemory(), for memory of any kind, and for send() and receive() alone. With
     * RLX_GPUDIRECT=1, rlx calls it for rlxMemDevice while the GPU's context is current. It fails
     * if the network would have to copy such memory through CUDA, since a copy may wait for a
     * kernel that waits for the network.
     *
     * A buffer's `region` then tells its kind. Only a message from device memory may be received in
     * device memory, and it may be received in host memory too. The network need not make its
     * writes visible to running kernels: rlx flushes them after done(). */
    rlxResult_t (*registerMemoryOfKind)(void *net, rlxMemKind_t kind, void *data, size_t bytes,
                                        void **region);
};

#ifdef __cplusplus
}
#endif

#endif

/* The types and the rules that rlx's headers share. <rlx/rlx.h> includes this.
 *
 * Arguments  A call named rlxComm*, rlxJob*, rlxWork* or rlxGetLastError* takes its object first.
 *            Others take their communicator or array last, before any stream. A `count` is in
 *            elements, `bytes` is a size, and `capacity` is the most that a buffer can take.
 * Ownership  Strings, lists and structs are read before a call returns, unless it says otherwise.
 *            The caller frees no string that it is given.
 * Enums      A later release may add values, and may return them. None changes, but the counts
 *            rlxNum... may rise. The last member, rlxMax..., makes every int a legal value in C++.
 * Structs    One that starts with `size` may get more fields at its end, each of which means "not
 *            given" or "not known" when it is 0. The others never change. Set `size` to the
 *            struct's sizeof, also where a call only fills it in. The program then works with any
 *            later library, which touches nothing beyond `size`. An earlier library zeroes the
 *            fields that it cannot fill in, and refuses to read one that it lacks unless that is 0.
 *            Where rlx hands the program a struct of its own, `size` says which fields are there.
 */
#ifndef RLX_TYPES_H
#define RLX_TYPES_H

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RLX_API __attribute__((visibility("default")))

typedef enum {
    rlxSuccess = 0,
    rlxUnhandledCudaError = 1,
    rlxSystemError = 2,
    rlxInternalError = 3,
    rlxInvalidArgument = 4,
    rlxInvalidUsage = 5,
    rlxRemoteError = 6, /**< Another rank failed or cannot be reached. */
    rlxInProgress = 7,
    rlxTimeout = 8,   /**< Nothing moved for RLX_TIMEOUT seconds. */
    rlxMismatch = 32, /**< Ranks made different calls, or have different settings. */
    rlxAborted = 33,
    rlxUnsupported = 34,
    rlxMaxResult = INT_MAX
} rlxResult_t;

typedef enum {
    rlxErrorNone = 0,
    rlxErrorUnsupportedType = 1,  /**< An unknown type, or one that the operator does not take. */
    rlxErrorTypeMismatch = 2,     /**< Two ranks, or an operator and a call, differ in type. */
    rlxErrorWrongDevice = 3,      /**< Memory or a stream is on the wrong side, or the wrong GPU. */
    rlxErrorInvalidBuffer = 4,    /**< NULL, misaligned, overlapping, too short or too large. */
    rlxErrorInvalidOperation = 5, /**< Any other misuse, or ranks that made different calls. */
    rlxErrorBadData = 6,          /**< A damaged ID or message, or a list that makes no sense. */
    rlxErrorExecution = 7,        /**< The system or the GPU failed. */
    rlxErrorRank = 8,             /**< A rank is lost, late, aborted, failed or out of range. */
    rlxErrorNetwork = 9,
    rlxErrorTopology = 10, /**< The job's size or layout is beyond a limit, or not agreed on. */
    rlxErrorWork = 11,     /**< Misuse of a work handle, or of its callback. */
    rlxErrorFailedEarlier = 12, /**< An earlier call has reported the communicator's failure. */
    rlxMaxErrorKind = INT_MAX
} rlxErrorKind_t;

typedef enum {
    rlxOriginNone = 0,
    rlxOriginErrno = 1,
    rlxOriginCuda = 2,    /**< A CUresult. */
    rlxOriginNetwork = 3, /**< The network's own code, such as a ucs_status_t. */
    rlxMaxErrorOrigin = INT_MAX
} rlxErrorOrigin_t;

/** What the `expected` and `actual` of an error are. */
typedef enum {
    rlxQuantityNone = 0,
    rlxQuantityType = 1,  /**< An rlxDataType_t. */
    rlxQuantityCount = 2, /**< A number of elements. */
    rlxQuantityBytes = 3,
    rlxQuantityIndex = 4, /**< The number of elements, and the index that is not below it. */
    rlxMaxQuantity = INT_MAX
} rlxQuantity_t;

typedef struct {
    size_t size;
    rlxResult_t result;
    rlxErrorKind_t kind;
    int rank; /**< The rank at fault, or -1. Of two that disagree, the other one. */
    rlxErrorOrigin_t origin;
    int status; /**< What `origin` returned, perhaps on another rank. */
    /** Where something does not fit: what there is room for, and what was asked or sent. Where two
     * ranks disagree: `actual` is what `rank` has, and `expected` what the other has. */
    uint64_t expected, actual;
    int64_t quantity; /**< An rlxQuantity_t. */
} rlxErrorDetails_t;

typedef enum {
    rlxInt8 = 0,
    rlxChar = 0,
    rlxUint8 = 1,
    rlxInt32 = 2,
    rlxInt = 2,
    rlxUint32 = 3,
    rlxInt64 = 4,
    rlxUint64 = 5,
    rlxFloat16 = 6,
    rlxHalf = 6,
    rlxFloat32 = 7,
    rlxFloat = 7,
    rlxFloat64 = 8,
    rlxDouble = 8,
    rlxBfloat16 = 9,
    rlxFloat8e4m3 = 10,
    rlxFloat8e5m2 = 11,
    rlxNumTypes = 12,
    rlxMaxDataType = INT_MAX
} rlxDataType_t;

/** Integers wrap, and their average is the wrapped sum divided toward zero. Min and max skip NaN
 * and order -0 below +0. A float average is finite if its inputs are. The 8-bit floats saturate. */
typedef enum {
    rlxSum = 0,
    rlxProd = 1,
    rlxMax = 2,
    rlxMin = 3,
    rlxAvg = 4,
    rlxNumOps = 5,  /**< How many operators apply to every type. */
    rlxBitAnd = 32, /**< The bitwise operators take integers only. */
    rlxBitOr = 33,
    rlxBitXor = 34,
    rlxMaxRedOp = INT_MAX
} rlxRedOp_t;

typedef enum { rlxMemHost = 0, rlxMemDevice = 1, rlxMaxMemKind = INT_MAX } rlxMemKind_t;

typedef struct rlxComm *rlxComm_t;
#define RLX_COMM_NULL NULL

/** A cudaStream_t or CUstream passes as it is. On a communicator without a GPU, the NULL stream
 * means RLX_STREAM_HOST. */
typedef struct CUstream_st *rlxStream_t;
#define RLX_STREAM_HOST ((rlxStream_t)0x10)

#define RLX_UNIQUE_ID_BYTES 128
typedef struct {
    char internal[RLX_UNIQUE_ID_BYTES];
} rlxUniqueId;

#define RLX_CONFIG_UNDEF_INT INT_MIN
#define RLX_DEVICE_NONE (-1)
#define RLX_WAIT_FOREVER (-1.0) /**< In place of a number of seconds: never. */

typedef struct rlxNet rlxNet_t; /**< See <rlx/net.h>. */

/** A communicator's settings. Start from RLX_CONFIG_INITIALIZER. A field that is left as it is
 * takes its value from the environment variable beside it, or else the default.
 *
 * RLX_CONFIG_UNDEF_INT is for the fields up to `heapBytes`. In those that later releases add, it is
 * 0 that means "not given". */
typedef struct {
    size_t size;
    const char *algo;        /**< RLX_ALGO: "auto", an algorithm, or lists of them. */
    const char *net;         /**< RLX_NET: "ofi", "ucx", "tcp" or "auto". */
    const rlxNet_t *network; /**< Used in place of those. Its name and context are not copied. */
    double heartbeat;        /**< RLX_HEARTBEAT: seconds to report a silent rank as lost. */
    double timeout;          /**< RLX_TIMEOUT: seconds without progress before a call fails. */
    int device;              /**< RLX_DEVICE: a CUDA ordinal, or RLX_DEVICE_NONE. */
    int reproducible;        /**< RLX_REPRODUCIBLE: 1 makes float results depend on inputs alone. */
    int maxCTAs;             /**< RLX_MAX_CTAS: the most GPU blocks that a call uses. */
    int p2pDisable;          /**< RLX_P2P_DISABLE: 1 sends GPU data through pinned host memory. */
    int zeroCopy;            /**< RLX_ZERO_COPY: 0 stops peers from reading this rank's buffers. */
    int64_t hostBuffBytes;   /**< RLX_HOST_BUFFSIZE: this rank's memory for host links. */
    int64_t deviceBuffBytes; /**< RLX_DEVICE_BUFFSIZE: this rank's memory for GPU links. */
    int64_t workBuffBytes;   /**< RLX_WORK_BUFFSIZE: pinned memory that describes large groups. */
    int64_t netBuffBytes;    /**< RLX_NET_BUFFSIZE: memory for data between nodes. */
    int64_t heapBytes;       /**< RLX_HEAP_SIZE: the most that a symmetric heap grows to. */
    const char *tuneFile;    /**< RLX_TUNE_FILE: a file from rlx-tune. */

    /** Or NULL. Once another thread has stored 1 here, atomically, an init call that waits for
     * ranks to join gives up with rlxAborted. The word must last until that call, or its group's
     * end, has returned. To end a split or a shrink, abort its parent. */
    const uint64_t *cancel;

    /** Or NULL. What messages call `timeout`, for a library that fills that in from a parameter of
     * its own. Up to 63 characters are kept. */
    const char *timeoutName;

    int encrypt; /**< RLX_ENCRYPT: 1 encrypts all that leaves a node. 0 does not turn that off. */

    /** 1 if the unique ID has travelled in the clear, as through MPI or PyTorch's store. Encryption
     * between nodes is then refused without RLX_SECRET. */
    int idIsPublic;
} rlxConfig_t;

#define RLX_CONFIG_INITIALIZER                                                                     \
    {                                                                                              \
        sizeof(rlxConfig_t), NULL, NULL, NULL, RLX_CONFIG_UNDEF_INT, RLX_CONFIG_UNDEF_INT,         \
            RLX_CONFIG_UNDEF_INT, RLX_CONFIG_UNDEF_INT, RLX_CONFIG_UNDEF_INT,                      \
            RLX_CONFIG_UNDEF_INT, RLX_CONFIG_UNDEF_INT, RLX_CONFIG_UNDEF_INT,                      \
            RLX_CONFIG_UNDEF_INT, RLX_CONFIG_UNDEF_INT, RLX_CONFIG_UNDEF_INT,                      \
            RLX_CONFIG_UNDEF_INT, NULL, NULL, NULL, 0, 0                                           \
    }

#ifdef __cplusplus
}
#endif

#endif

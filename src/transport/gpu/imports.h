/* The peers' side of exports.h: the requests that ranks make about their exports, and the mappings
 * that those lead to. Only a rank's service thread uses this, with the rank's context current.
 *
 * Local rank 0 also makes multicast objects. Ranks offer their exports one by one, and it takes the
 * oldest offers of one size to belong together. If they do not, a call's ranks find that their
 * places differ, and go without the switch. */
#pragma once

#include "device/sharing.h"
#include "transport/gpu/peers.h"
#include "transport/shm/service.h"

typedef enum {
    RLX_IMPORT_MAP, /* the export's next piece; the answer is the export's address */
    RLX_IMPORT_UNMAP,
    RLX_IMPORT_OFFER,
    /* exports.c serves the rest. */
    RLX_IMPORT_TIDY,
    RLX_IMPORT_JOIN,
    RLX_IMPORT_BIND
} rlx_import_request_kind;

typedef struct {
    uint32_t kind;
    int32_t from;           /* a local rank */
    uint64_t number, bytes; /* of its export, or of the multicast object */
    rlx_piece_handle piece;
    uint64_t members[RLX_MAX_CLIQUE]; /* the numbers of an object's exports, by local rank */
} rlx_import_request;

_Static_assert(sizeof(rlx_import_request) <= RLX_MAX_REQUEST_BYTES, "the service has room for it");

rlx_import_request rlx_import_request_make(rlx_import_request_kind kind, int from, uint64_t number,
                                           uint64_t bytes);

typedef struct {
    int from;
    uint64_t number, bytes;
} rlx_offer;

/* It starts as zeros. */
typedef struct {
    RLX_VECTOR(rlx_import *) mapped;
    rlx_resource *dropped; /* a list */
    RLX_VECTOR(rlx_offer) offers;
    uint64_t objects_made;
} rlx_gpu_imports;

uint64_t rlx_gpu_imports_serve(rlx_gpu_imports *imports, rlx_service *service,
                               const rlx_import_request *request, int fd);

/* Leaves a resource, or NULL, to the next function. */
void rlx_gpu_imports_drop(rlx_gpu_imports *imports, rlx_resource *resource);

/* A mapping keeps its owner from getting the memory back, so this does not wait for an init or a
 * destroy. It releases while no rlx kernel is pending, and returns whether nothing is left. */
bool rlx_gpu_imports_release(rlx_gpu_imports *imports);

/* On any thread, once the service thread has ended. */
void rlx_gpu_imports_close(rlx_gpu_imports *imports);

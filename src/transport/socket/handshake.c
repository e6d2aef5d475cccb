#include "transport/socket/handshake.h"

#include <stdio.h>
#include <string.h>

enum { OPENING = 1, CHALLENGE, PACKET, DERIVED };

static uint64_t rotate(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }

static void sip_rounds(uint64_t v[4], int rounds)
{
    for (int i = 0; i < rounds; i++) {
        v[0] += v[1];
        v[2] += v[3];
        v[1] = rotate(v[1], 13) ^ v[0];
        v[3] = rotate(v[3], 16) ^ v[2];
        v[0] = rotate(v[0], 32) + v[3];
        v[2] += v[1];
        v[1] = rotate(v[1], 17) ^ v[2];
        v[3] = rotate(v[3], 21) ^ v[0];
        v[2] = rotate(v[2], 32);
    }
}

uint64_t rlx_keyed_hash(const rlx_secret *secret, const void *data, size_t bytes)
{
    uint64_t key[2];
    memcpy(key, secret, sizeof key);
    uint64_t v[4] = {key[0] ^ 0x736f6d6570736575, key[1] ^ 0x646f72616e646f6d,
                     key[0] ^ 0x6c7967656e657261, key[1] ^ 0x7465646279746573};
    for (size_t at = 0; at <= bytes; at += 8) {
        uint64_t word = 0;
        memcpy(&word, (const char *)data + at, rlx_min(8, bytes - at));
        if (bytes - at < 8)
            word |= (uint64_t)bytes << 56;
        v[3] ^= word;
        sip_rounds(v, 2);
        v[0] ^= word;
    }
    v[2] ^= 0xff;
    sip_rounds(v, 4);
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}

uint64_t rlx_prove_opening(const rlx_secret *secret, uint64_t number)
{
    const uint64_t words[] = {OPENING, number};
    return rlx_keyed_hash(secret, words, sizeof words);
}

uint64_t rlx_prove_challenge(const rlx_secret *secret, uint64_t number, uint64_t challenge)
{
    const uint64_t words[] = {CHALLENGE, number, challenge};
    return rlx_keyed_hash(secret, words, sizeof words);
}

uint64_t rlx_prove_packet(const rlx_secret *secret, const rlx_handshake_packet *packet,
                          uint64_t challenge)
{
    const size_t skipped = sizeof packet->body.proof;
    const uint64_t words[] = {PACKET, packet->opening.number, challenge,
                              rlx_keyed_hash(secret, (const char *)&packet->body + skipped,
                                             sizeof packet->body - skipped)};
    return rlx_keyed_hash(secret, words, sizeof words);
}

rlx_secret rlx_secret_derive(const rlx_secret *secret, const char *purpose, uint64_t nonce)
{
    rlx_secret derived = {.encrypts = secret->encrypts};
    for (uint64_t half = 0; half < 2; half++) {
        const uint64_t words[] = {DERIVED, half, nonce,
                                  rlx_keyed_hash(secret, purpose, strlen(purpose))};
        const uint64_t hash = rlx_keyed_hash(secret, words, sizeof words);
        memcpy(derived.bytes + half * sizeof hash, &hash, sizeof hash);
    }
    return derived;
}

rlx_secret rlx_handshake_key(const rlx_secret *secret, uint64_t name)
{
    return name ? rlx_secret_derive(secret, "listener", name) : *secret;
}

void rlx_error_bound(rlx_error *error, int nranks)
{
    const uint32_t result = error->result;
    error->message[RLX_MESSAGE_BYTES - 1] = '\0';
    if (result == rlxInProgress || (result > rlxTimeout && result < rlxMismatch) ||
        result > rlxUnsupported)
        error->result = rlxInternalError;
    if (error->cause.blamed > (uint32_t)nranks)
        error->cause.blamed = 0;
    if (error->cause.witness > (uint32_t)nranks)
        error->cause.witness = 0;
    if (!error->cause.blamed || !rlx_peer_state_is_lost(error->cause.peer_state))
        error->cause.peer_state = RLX_PEER_PRESENT;
    if (error->cause.kind > rlxErrorFailedEarlier)
        error->cause.kind = rlxErrorNone;
    if (error->cause.quantity > rlxQuantityIndex)
        error->cause.quantity = rlxQuantityNone;
    if (error->cause.origin > rlxOriginNetwork)
        error->cause.origin = rlxOriginNone;
}

rlx_error rlx_error_for_others(const rlx_error *own, int rank, const char *stage)
{
    if (own->result == rlxRemoteError && own->cause.peer_state == RLX_PEER_SILENT &&
        !own->cause.blamed) {
        rlx_error lost = {rlxRemoteError, .cause = rlx_cause_from(rank, own)};
        lost.cause.peer_state = RLX_PEER_SILENT;
        snprintf(
            lost.message, sizeof lost.message,
            "rank %d was stopped or cut off in %.40s, and missed its heartbeat (RLX_HEARTBEAT)",
            rank, stage);
        return lost;
    }
    if (own->result == rlxSuccess || own->result == rlxRemoteError || own->result == rlxMismatch ||
        (own->result == rlxTimeout && own->cause.kind == rlxErrorRank))
        return *own;
    rlx_error told = {rlxRemoteError, .cause = rlx_cause_from(rank, own)};
    snprintf(told.message, sizeof told.message, "rank %d failed in %.40s: %.400s", rank, stage,
             own->message);
    return told;
}

rlxResult_t rlx_error_report_given_up(int rank)
{
    const rlx_cause cause = {rlxErrorNetwork, .peer_state = RLX_PEER_SILENT};
    return RLX_FAIL_FOR(rlxRemoteError, cause,
                        "the other ranks have given up this one, rank %d: they heard nothing from "
                        "it for a heartbeat (RLX_HEARTBEAT)",
                        rank);
}

rlxResult_t rlx_error_pass_on(const rlx_error *error, int rank)
{
    if (error->result == rlxSuccess)
        return rlxSuccess;
    if (error->cause.peer_state == RLX_PEER_SILENT && error->cause.blamed == (uint32_t)rank + 1)
        return rlx_error_report_given_up(rank);
    return RLX_FAIL_FOR(error->result, error->cause, "%s", error->message);
}

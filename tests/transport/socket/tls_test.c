/* Encrypted connections: that they behave as plain ones do, and what they refuse. */
#include "../dial_own.h"
#include "tls_pair.h"

#include "support/runner.h"

#include "transport/socket/encryption.h"
#include "transport/socket/socket.h"

#include <dlfcn.h>
#include <sys/mman.h>

#define SOON (rlx_now() + 30)
#define STREAM_BYTES (4 << 20)

static const rlx_secret plain = {.bytes = {7}};
static uint8_t stream[STREAM_BYTES], copy[STREAM_BYTES];
static uint64_t draws;

static size_t draw(size_t below) { return rlx_mix(1, ++draws) % below; }

static void need_openssl(void)
{
    if (rlx_openssl_load())
        skip(rlx_openssl_load());
    for (size_t i = 0; i < sizeof stream; i++)
        stream[i] = (uint8_t)(i + i / 251);
}

static rlx_secret encrypting(const char *text)
{
    rlx_secret secret = plain;
    CHECK(rlx_secret_make_encrypting(&secret, text));
    return secret;
}

static rlx_listener *listen_with(rlx_secret secret, rlx_address *address)
{
    rlx_listener *listener;
    *address = (rlx_address){.node = 1, .endpoints = {{AF_INET, .host = {127, 0, 0, 1}}}};
    OK(rlx_listener_open(address, &secret, &listener));
    return listener;
}

/* Over TCP, on loopback. */
static void connect_ends(int *writer, int *reader)
{
    rlx_address address;
    rlx_handshake handshake = {.secret = encrypting("")};
    rlx_listener *listener = listen_with(handshake.secret, &address);
    CHECK(dial_own(listener, &address, 0, &handshake, SOON, writer) == 0);
    CHECK(rlx_listener_accept(listener, SOON, &handshake, reader) == 0);
    rlx_listener_close(listener);
    setsockopt(*writer, SOL_SOCKET, SO_SNDBUF, &(int){50000}, sizeof(int));
}

static bool is_readable(int fd, int milliseconds)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) > 0;
}

/* Cuts up to `most` bytes into four parts, of which some are empty. */
static void cut(uint8_t *data, size_t least, size_t most, struct iovec parts[4])
{
    size_t left = rlx_max(least, rlx_min(most, 1 + draw((size_t)1 << draw(19))));
    for (int i = 0; i < 4; i++) {
        parts[i] = (struct iovec){data, i == 3 ? left : draw(2) * draw(left + 1)};
        data += parts[i].iov_len;
        left -= parts[i].iov_len;
    }
}

TEST(any_pieces_arrive_and_poll_sees_them)
{
    int writer, reader, short_writes = 0;
    need_openssl();
    connect_ends(&writer, &reader);
    for (size_t written = 0, got = 0; got < STREAM_BYTES;) {
        struct iovec parts[4];
        if (written < STREAM_BYTES && (written == got || draw(2))) {
            cut(stream + written, rlx_socket_committed(writer), STREAM_BYTES - written, parts);
            const ssize_t sent = rlx_socket_writev(writer, parts, 4);
            CHECK(sent > 0 || errno == EAGAIN);
            written += sent > 0 ? sent : 0;
            short_writes += rlx_socket_committed(writer) > 0;
            continue;
        }
        CHECK(is_readable(reader, 30000));
        cut(copy + got, 1, STREAM_BYTES - got, parts);
        const ssize_t read = rlx_socket_readv(reader, parts, 4);
        CHECK(read > 0 || (read < 0 && errno == EAGAIN));
        got += read > 0 ? read : 0;
        CHECK(got <= written);
    }
    CHECK(short_writes > 0 && memcmp(copy, stream, sizeof copy) == 0);
    CHECK(!is_readable(reader, 0) && !is_readable(writer, 0));
}

static size_t fill_socket(int writer)
{
    size_t written = 0;
    while (!rlx_socket_committed(writer) && written < STREAM_BYTES) {
        const ssize_t sent =
            rlx_socket_write_some(writer, stream + written, STREAM_BYTES - written);
        written += sent > 0 ? sent : 0;
    }
    CHECK(rlx_socket_committed(writer));
    return written;
}

TEST(exactly_what_counts_as_written_outlasts_the_writer)
{
    int writer, reader;
    need_openssl();
    connect_ends(&writer, &reader);
    const size_t written = fill_socket(writer);
    CHECK(rlx_socket_write_some(writer, stream, rlx_socket_committed(writer) - 1) < 0 &&
          errno == EINVAL);
    rlx_socket_close(&writer);
    CHECK(rlx_socket_receive(reader, copy, written, SOON) == 0 && !memcmp(copy, stream, written));
    CHECK(rlx_socket_receive(reader, copy, 1, SOON) == ECONNRESET);
}

TEST(what_is_acknowledged_can_be_read)
{
    int writer, reader;
    size_t got = 0;
    need_openssl();
    connect_ends(&writer, &reader);
    const size_t written = fill_socket(writer);
    for (const double deadline = SOON; got < written || rlx_socket_unacknowledged(writer);) {
        const size_t safe = written - rlx_min(written, rlx_socket_unacknowledged(writer));
        CHECK(rlx_socket_read(reader, copy, safe, &got) == 0 && rlx_now() < deadline);
        rlx_socket_read(reader, copy, rlx_min(written, got + 1000), &got);
    }
}

TEST(a_record_is_unreadable_until_its_last_byte_has_come)
{
    need_openssl();
    const tls_end a = open_tls_end(true, 1), b = open_tls_end(false, 1);
    CHECK(shake_hands(&a, &b));
    for (int i = 0; i < 200; i++)
        CHECK(write_tls(&a, stream, 10) == 10 && tap(&a, copy, 100) == 32);
    for (size_t missing = 0; missing <= (size_t)200 * 32; missing++) {
        const size_t exact = 10 * rlx_div_up(missing, 32),
                     given = rlx_tls_unreadable(a.tls, missing);
        CHECK(missing <= (size_t)100 * 32 ? given == exact : given >= exact);
    }
    close_tls_end(&a);
    close_tls_end(&b);
}

TEST(a_send_that_timed_out_does_not_take_the_place_of_the_next)
{
    int writer, reader;
    size_t sends = 0, got = 0;
    need_openssl();
    connect_ends(&writer, &reader);
    while (rlx_socket_send(writer, stream + 1000 * sends++, 1000, 0) == 0)
        CHECK(1000 * sends < STREAM_BYTES / 2);
    for (const double deadline = SOON; rlx_socket_write_some(writer, "next", 4) != 4;) {
        CHECK(errno == EAGAIN && rlx_now() < deadline);
        rlx_socket_read(reader, copy, sizeof copy, &got);
    }
    CHECK(rlx_socket_receive(reader, copy + got, 1000 * sends + 4 - got, SOON) == 0);
    CHECK(!memcmp(copy, stream, 1000 * sends) && !memcmp(copy + 1000 * sends, "next", 4));
}

TEST(a_listener_admits_only_its_own_key)
{
    need_openssl();
    rlx_secret untold = encrypting("a");
    untold.encrypts = 0;
    const rlx_secret callers[] = {plain, encrypting("b"), untold, encrypting("a")};
    for (int is_root = 0; is_root < 2; is_root++) {
        rlx_address address;
        rlx_listener *listener = listen_with(is_root ? plain : encrypting("a"), &address);
        rlx_listener_admit_encrypting(listener, "a");
        for (int i = 0; i < 4; i++) {
            rlx_handshake handshake = {callers[i], .rank = 5};
            int fd, taken = -1;
            const bool welcome = i == 3 || (is_root && i == 0);
            dial_own(listener, &address, 0, &handshake, SOON, &fd);
            CHECK(rlx_listener_accept(listener, welcome ? SOON : rlx_now() + 0.02, &handshake,
                                      &taken) == (welcome ? 0 : ETIMEDOUT));
            CHECK(handshake.rank == 5 && !memcmp(&handshake.secret, &callers[i], sizeof plain));
            rlx_socket_close(&fd);
            rlx_socket_close(&taken);
        }
        rlx_listener_close(listener);
    }

    const tls_end caller = open_tls_end(true, 1), other = open_tls_end(false, 2);
    CHECK(step_tls_end(&caller, &other) == EAGAIN && rlx_tls_handshake(other.tls) == EPROTO);
    CHECK(write_tls(&caller, "x", 1) < 0 && write_tls(&other, "x", 1) < 0);
    close_tls_end(&caller);
    close_tls_end(&other);
}

/* A record that is changed, repeated, left out or sent back gives none of its bytes. */
TEST(changed_records_end_the_connection)
{
    enum { BYTES = 8, RECORD = BYTES + 22, REPEATED = RECORD, SKIPPED_ONE, REFLECTED, UNTOUCHED };
    need_openssl();
    for (int how = 0; how <= UNTOUCHED; how++) {
        const tls_end a = open_tls_end(true, 1), b = open_tls_end(false, 1);
        uint8_t records[4][RECORD];
        CHECK(shake_hands(&a, &b));
        for (int i = 0; i < 4; i++) {
            CHECK(write_tls(i < 3 ? &a : &b, stream + (size_t)BYTES * i, BYTES) == BYTES);
            CHECK(tap(i < 3 ? &a : &b, records[i], 2 * (size_t)RECORD) == RECORD);
        }
        if (how < RECORD)
            records[1][how] ^= 1;
        feed(&b, records[0], RECORD);
        feed(&b,
             records[how == REPEATED      ? 0
                     : how == SKIPPED_ONE ? 2
                     : how == REFLECTED   ? 3
                                          : 1],
             RECORD);
        const size_t good = how == UNTOUCHED ? 2 * BYTES : BYTES;
        CHECK(read_tls(&b, copy, 100) == (ssize_t)good && !memcmp(copy, stream, good));
        feed(&b, stream, 300); /* a longer length waits for more */
        for (int again = 0; again < 2; again++)
            CHECK(read_tls(&b, copy, 100) < 0 && errno == EBADMSG && is_readable(b.fd, 0));
        close_tls_end(&a);
        close_tls_end(&b);
    }
}

TEST(the_writer_changes_its_key_and_the_reader_sends_nothing)
{
    enum { RECORDS = 7, BYTES = RECORDS * RLX_TLS_RECORD_BYTES, KEY_UPDATE = 27 };
    static char wire[2 * BYTES];
    need_openssl();
    const tls_end a = open_tls_end(true, 1), b = open_tls_end(false, 1);
    CHECK(shake_hands(&a, &b));
    rlx_tls_limit_key(a.tls, 1);
    for (int round = 0; round < 8; round++) {
        CHECK(write_tls(&a, stream, BYTES) == BYTES);
        const size_t bytes = tap(&a, wire, sizeof wire);
        CHECK(bytes == (size_t)(BYTES + RECORDS * 22 + (RECORDS - !round) * KEY_UPDATE));
        feed(&b, wire, bytes);
        CHECK(read_tls(&b, copy, sizeof copy) == BYTES && !memcmp(copy, stream, BYTES));
    }
    CHECK(tap(&b, wire, sizeof wire) == 0);
    close_tls_end(&a);
    close_tls_end(&b);
}

/* The length of a ServerHello's extension, or 0. */
static size_t extension_bytes(const uint8_t *record, int type)
{
    const uint8_t *end = record + 5 + (record[3] << 8 | record[4]);
    for (const uint8_t *at = record + 49 + record[43]; at < end; at += 4 + (at[2] << 8 | at[3]))
        if ((at[0] << 8 | at[1]) == type)
            return at[2] << 8 | at[3];
    return 0;
}

TEST(the_systems_settings_do_not_weaken_it)
{
    enum { PRE_SHARED_KEY = 41, SUPPORTED_VERSIONS = 43, KEY_SHARE = 51 };
    char path[64];
    uint8_t flight[8192];
    const int file = memfd_create("openssl.cnf", 0);
    dprintf(file, "openssl_conf=a\n[a]\nssl_conf=b\n[b]\nsystem_default=c\n[c]\n"
                  "MaxProtocol=TLSv1.2\nOptions=AllowNoDHEKEX\nNumTickets=2\nRecordPadding=512\n"
                  "Ciphersuites=TLS_AES_128_CCM_8_SHA256\n");
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    setenv("OPENSSL_CONF", path, 1);
    need_openssl();
    const tls_end a = open_tls_end(true, 1), b = open_tls_end(false, 1);
    CHECK(step_tls_end(&a, &b) == EAGAIN && rlx_tls_handshake(b.tls) == EAGAIN);
    feed(&a, flight, tap(&b, flight, sizeof flight));
    CHECK(flight[0] == 22 && flight[5] == 2 && flight[45 + flight[43]] == 1); /* AES-128-GCM */
    CHECK(extension_bytes(flight, PRE_SHARED_KEY) && extension_bytes(flight, SUPPORTED_VERSIONS));
    CHECK(extension_bytes(flight, KEY_SHARE) >= 32);
    CHECK(step_tls_end(&a, &b) == 0 && rlx_tls_handshake(b.tls) == 0);
    CHECK(tap(&b, flight, sizeof flight) == 0);
    CHECK(write_tls(&a, "x", 1) == 1 && tap(&a, flight, sizeof flight) == 23);
    close_tls_end(&a);
    close_tls_end(&b);
}

/* As at the exit of a program that started OpenSSL first. */
TEST(connections_outlast_openssls_shutdown)
{
    int writer, reader;
    need_openssl();
    connect_ends(&writer, &reader);
    Dl_info loaded;
    CHECK(dladdr(rlx_openssl.SSL_new, &loaded));
    void *library = dlopen(loaded.dli_fname, RTLD_LAZY);
    if (!dlsym(library, "OPENSSL_atexit"))
        skip("this OpenSSL does not shut down at exit");
    ((void (*)(void))dlsym(library, "OPENSSL_cleanup"))();
    CHECK(rlx_socket_send(writer, stream, 20000, SOON) == 0);
    CHECK(rlx_socket_receive(reader, copy, 20000, SOON) == 0 && !memcmp(copy, stream, 20000));
    CHECK(!rlx_secret_make_encrypting(&(rlx_secret){0}, ""));
    rlx_socket_close(&writer);
    rlx_socket_close(&reader);
    _exit(0); /* what OpenSSL can no longer free would count as a leak */
}

TEST(only_an_encrypting_caller_marks_its_opening_whatever_it_has_drawn)
{
    for (uint64_t top = 0; top <= UINT16_MAX; top++) {
        CHECK(rlx_opening_is_marked(rlx_opening_number(top << 48, true)));
        CHECK(!rlx_opening_is_marked(rlx_opening_number(top << 48, false)));
    }
}

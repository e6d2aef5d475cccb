#include "rig.h"

#include "calls.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <getopt.h>
#include <linux/futex.h>
#include <sys/stat.h>
#include <sys/syscall.h>

rig_options options = {.runs = 100, .jobs = 16, .seed = 1, .heartbeat = 2, .slack = 20};

static const char *const transport_names[] = {"shm", "tcp", "ucx", "ofi"};

static void parse(int argc, char **argv)
{
    const struct option known[] = {{"runs", required_argument, NULL, 'r'},
                                   {"seed", required_argument, NULL, 's'},
                                   {"jobs", required_argument, NULL, 'j'},
                                   {"heartbeat", required_argument, NULL, 'h'},
                                   {"slack", required_argument, NULL, 'l'},
                                   {"loopback", no_argument, &options.loopback, 1},
                                   {"ofi", no_argument, &options.ofi, 1},
                                   {"verbose", no_argument, &options.verbose, 1},
                                   {0}};
    for (int c; (c = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        if (c == 'r')
            options.runs = atoi(optarg);
        else if (c == 's')
            options.seed = strtoull(optarg, NULL, 10);
        else if (c == 'j')
            options.jobs = atoi(optarg);
        else if (c == 'h')
            options.heartbeat = atof(optarg);
        else if (c == 'l')
            options.slack = atof(optarg);
        else if (c)
            exit(2);
    }
    CHECK(optind == argc && options.runs > 0 && options.jobs > 0 && options.heartbeat > 0);
}

/* Each question is put in a child, so that this process stays as it is. */
void rig_open(int argc, char **argv)
{
    enum { NO_NAMESPACES = 2 };
    parse(argc, argv);
    pid_t pid = spawn();
    if (pid == 0)
        _exit(options.loopback || !network_make(&(layout){.nodes = 1, .decoy = true})
                  ? NO_NAMESPACES
                  : !network_reject(0, true));
    const int status = reap(pid);
    options.firewall = status == 0;
    if ((options.loopback = status == NO_NAMESPACES))
        puts("Without namespaces: nodes are RLX_HOSTID values on loopback, and none is cut off.");
    else if (!options.firewall)
        puts("Without nft: outages only drop packets.");

#ifdef RLXTEST_UCX
    if ((pid = spawn()) == 0)
        _exit(!dlopen("libucp.so.0", RTLD_NOW));
    options.ucx = reap(pid) == 0 && !getenv("RLX_ENCRYPT"); /* UCX cannot encrypt */
#endif
    if (!options.ucx)
        puts("Without UCX.");
#ifdef RLXTEST_CUDA
    options.device = true;
#else
    puts("Without a GPU.");
#endif
}

void run_jobs(int count, void (*job)(int))
{
    for (int started = 0, running = 0; started < count || running > 0;) {
        if (started == count || running == options.jobs) {
            CHECK(wait(NULL) > 0);
            running--;
        } else if (spawn() == 0) {
            job(started);
            _exit(0);
        } else {
            started++, running++;
        }
    }
}

layout draw_layout(uint64_t *state, int most_ranks, int device_odds)
{
    layout l = {.transport = draw(state, OFI)};
    if (options.ofi)
        l.transport = OFI;
    l.device = draw(state, device_odds) == 0 && options.device;
    l.nranks = 2 + draw(state, l.device ? 3 : most_ranks - 1);
    l.nodes = 2 + draw(state, (l.nranks < MOST_NODES ? l.nranks : MOST_NODES) - 1);
    if (l.transport == SHM)
        l.nodes = 1;
    for (int rank = 0, shift = draw(state, l.nranks); rank < l.nranks; rank++)
        l.node_of[(rank + shift) % l.nranks] = rank < l.nodes ? rank : draw(state, l.nodes);
    l.ipv6 = draw(state, 4) == 0 && l.transport == TCP && !options.loopback &&
             !access("/proc/net/if_inet6", 0);
    l.decoy = draw(state, 4) == 0 && l.transport != SHM && !options.loopback;
    if (l.transport == UCX && !options.ucx)
        l.transport = TCP;
    return l;
}

void print_layout(FILE *out, const layout *l)
{
    fprintf(out, "%s, %s, ranks on nodes ", l->device ? "device" : "host",
            transport_names[l->transport]);
    for (int rank = 0; rank < l->nranks; rank++)
        fprintf(out, "%d", l->node_of[rank]);
    fprintf(out, "%s%s", l->ipv6 ? ", IPv6" : "", l->decoy ? ", decoy" : "");
}

void count_layout(layout_counts *counts, const layout *l)
{
    counts->all++;
    counts->device += l->device;
    counts->transports[l->transport]++;
}

void print_layout_counts(const layout_counts *c)
{
    printf("%d on a GPU; %d on one node, %d over TCP, %d over UCX, %d over libfabric\n", c->device,
           c->transports[SHM], c->transports[TCP], c->transports[UCX], c->transports[OFI]);
}

static int compare_seconds(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

void print_times(double *seconds, int count)
{
    qsort(seconds, count, sizeof *seconds, compare_seconds);
    printf(" %6d %8.3f %8.3f", count, seconds[count / 2], seconds[count - 1]);
}

static atomic_uint *announcements;

void announce(void)
{
    ++*announcements;
    syscall(SYS_futex, announcements, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

unsigned count_announcements(void) { return *announcements; }

static struct timespec to_timespec(double time)
{
    return (struct timespec){(time_t)time, (long)(1e9 * (time - (double)(time_t)time))};
}

void await_announcement(unsigned seen, double deadline)
{
    const struct timespec t = to_timespec(deadline);
    syscall(SYS_futex, announcements, FUTEX_WAIT_BITSET, seen, &t, NULL, FUTEX_BITSET_MATCH_ANY);
}

void sleep_until(double time)
{
    const struct timespec t = to_timespec(time);
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &t, NULL) == EINTR)
        continue;
}

/* The signal ends the parent's wait, and the count keeps it from starting one. */
static void on_child(int signal_number)
{
    (void)signal_number;
    ++*announcements;
}

void job_open(const layout *l)
{
    CHECK(setpgid(0, 0) == 0); /* or a stopped rank gets SIGHUP when the program's shell ends */
    announcements = shared_memory(sizeof *announcements);
    CHECK(options.loopback || network_make(l));
    CHECK(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0); /* it inherits the ranks' orphans */
    CHECK(signal(SIGCHLD, on_child) != SIG_ERR);
    const int log = memfd_create("log", MFD_CLOEXEC);
    CHECK(log >= 0 && fcntl(log, F_SETFL, O_APPEND) == 0 && dup2(log, STDERR_FILENO) >= 0);
    close(log);
}

static size_t log_bytes(void)
{
    struct stat status;
    CHECK(fstat(STDERR_FILENO, &status) == 0);
    return status.st_size;
}

bool log_is_empty(void) { return log_bytes() == 0; }

void log_flush(const char *heading)
{
    if (heading) {
        const size_t start = strlen(heading), bytes = log_bytes();
        char *text = malloc(start + bytes + 1);
        CHECK(text && pread(STDERR_FILENO, stpcpy(text, heading), bytes, 0) == (ssize_t)bytes);
        CHECK(write(STDOUT_FILENO, text, start + bytes) >= 0);
        free(text);
    }
    CHECK(ftruncate(STDERR_FILENO, 0) == 0);
}

bool job_left_nothing(void)
{
    const bool process = waitpid(-1, NULL, WNOHANG) >= 0;
    const bool file = !options.loopback && count_entries("/dev/shm") > 0;
    if (process || file)
        fprintf(stderr, "LEFT BEHIND a %s\n", process ? "process" : "file");
    return !process && !file;
}

static int first_descriptors;

/* A seed does not fix the timing, so a crash may not come again under a debugger. */
static void on_crash(int signal_number)
{
    void *frames[32];
    backtrace_symbols_fd(frames, backtrace(frames, 32), STDERR_FILENO);
    raise(signal_number);
}

void rank_open(const layout *l, int rank)
{
    backtrace(&(void *){NULL}, 1); /* loads the unwinder */
    const struct sigaction once = {.sa_handler = on_crash, .sa_flags = SA_RESETHAND};
    CHECK(sigaction(SIGSEGV, &once, NULL) == 0 && sigaction(SIGABRT, &once, NULL) == 0);
    CHECK(signal(SIGCHLD, SIG_DFL) != SIG_ERR && dup2(STDERR_FILENO, STDOUT_FILENO) >= 0);
    if (options.loopback)
        set_number("RLX_HOSTID", l->node_of[rank]);
    else
        network_enter(l->node_of[rank]);
    setenv("RLX_SOCKET_IFNAME", options.loopback ? "=lo" : "=decoy,eth0", 1);
    setenv("UCX_NET_DEVICES", options.loopback ? "lo" : "eth0", 1);
    setenv("UCX_TLS", "tcp,self", 1);
    setenv("RLX_NET", transport_names[l->transport == SHM ? TCP : l->transport], 1);
    setenv("FI_PROVIDER", "net,tcp", 0);
    setenv("FI_TCP_IFACE", options.loopback ? "lo" : "eth0", 1);
    setenv("FI_NET_IFACE", options.loopback ? "lo" : "eth0", 1);
    setenv("RLX_DEVICE", l->device ? "0" : "none", 1);
    setenv("SIMGPU_DEVICES", "1", 1);
    setenv("SIMGPU_WATCHDOG_MS", "0", 1);
    set_number("RLX_TIMEOUT", TIMEOUT_SECONDS);
    if (l->device)
        gpu_open();
    first_descriptors = count_entries("/proc/self/fd");
}

static int count_shared_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[512];
    int count = 0;
    CHECK(maps);
    while (fgets(line, sizeof line, maps))
        count += strstr(line, "memfd:rlx") != NULL;
    fclose(maps);
    return count;
}

static int count_own_threads(void)
{
    DIR *dir = opendir("/proc/self/task");
    int count = 0;
    CHECK(dir);
    for (const struct dirent *entry; (entry = readdir(dir));) {
        char path[300], name[32] = "";
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", entry->d_name);
        FILE *file = fopen(path, "re");
        count += file && fgets(name, sizeof name, file) && strncmp(name, "rlx-", 4) == 0;
        if (file)
            fclose(file);
    }
    closedir(dir);
    return count;
}

void rank_check_nothing_is_left(int rank)
{
    for (const double began = now();; sleep_until(now() + 0.005 + (now() - began) / 2)) {
        const int threads = count_own_threads(), mappings = count_shared_mappings();
        const int descriptors = count_entries("/proc/self/fd") - first_descriptors;
        /* libfabric's providers for TCP keep a socket that they were accepting as they closed. */
        if (!threads && !mappings && descriptors <= (options.ofi ? MOST_NODES : 0))
            return;
        if (now() > began + options.slack) {
            fprintf(stderr, "rank %d: LEFT BEHIND %d threads, %d mappings and %d descriptors\n",
                    rank, threads, mappings, descriptors);
            _exit(1);
        }
    }
}

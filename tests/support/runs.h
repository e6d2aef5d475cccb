/* How CTest runs a GoogleTest program. By default every test runs once, in one process with the
 * other tests of its file that have the same labels. A file states its own exceptions:
 *
 *   LABEL("*HundredThousand*", "heavy");
 *   RUN_IN("*AcrossNodes*", EACH_NETWORK);        once in each, and not in the plain environment
 *   ALSO_RUN_IN("Graph.*", env::weak_memory);     once more, with only that environment's labels
 *
 * Tests with the same environment and labels share a process, whatever their file.
 *
 * A pattern is as for --gtest_filter, and applies only to the tests of its own file. One that
 * matches none is an error. docs/dev/contributing.md says what the labels mean. */
#ifndef RLX_TESTS_SUPPORT_RUNS_H
#define RLX_TESTS_SUPPORT_RUNS_H

#include <initializer_list>

namespace rlxtest {

/* A build that lacks this leaves the environment out. */
enum class Needs { nothing, simulator, ucx, ofi, mpi };

/* Variables and labels have spaces between them. */
struct Environment {
    const char *name, *variables, *labels = "";
    Needs needs = Needs::nothing;
};

/* Those that several files use. */
namespace env {

constexpr Environment tcp = {"tcp", "RLX_NET=tcp"};
constexpr Environment ucx = {"ucx", "RLX_NET=ucx", "heavy", Needs::ucx};
constexpr Environment ofi = {"ofi", "RLX_NET=ofi", "long", Needs::ofi};
constexpr Environment mpi = {"mpi",
                             "RLXTEST_MPI_NETWORK=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self "
                             "OMPI_MCA_oob_tcp_if_include=lo",
                             "heavy", Needs::mpi};
#define EACH_NETWORK env::tcp, env::ucx, env::ofi, env::mpi

/* These spread every World over two nodes. */
constexpr Environment two_nodes = {"two-nodes", "RLX_NET=tcp RLXTEST_NODES=01"};
constexpr Environment two_gpu_nodes = {"two-nodes", "RLX_NET=tcp RLXTEST_NODES=0011",
                                       "gpu-ipc heavy"};

/* For tests that allocate gigabytes, and would spend most of their time on page faults. */
constexpr Environment huge_pages = {"huge-pages", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"};

/* ThreadSanitizer follows each warp as a thread, and only a few hundred of them. */
constexpr Environment simulated(const char *name, const char *variables)
{
    return {name, variables, "no-tsan", Needs::simulator};
}

constexpr Environment weak_memory = simulated("weak-tcp", "SIMGPU_WEAK=1 RLX_NET=tcp");
constexpr Environment old_gpu = simulated("sm75", "SIMGPU_ARCH=75");
constexpr Environment no_peers = simulated("peers-none", "SIMGPU_PEER=none");
constexpr Environment paired_peers = simulated("peers-pairs", "SIMGPU_PEER=pairs");
constexpr Environment broken_peers = simulated("peers-broken", "SIMGPU_PEER=broken");

} // namespace env

enum class Rule { label, run_in, also_run_in };

bool add_rule(Rule kind, const char *file, const char *pattern,
              std::initializer_list<Environment> environments);

} // namespace rlxtest

#define LABEL(pattern, labels) ADD_RULE(label, pattern, __COUNTER__, {"", "", labels})
#define RUN_IN(pattern, ...) ADD_RULE(run_in, pattern, __COUNTER__, __VA_ARGS__)
#define ALSO_RUN_IN(pattern, ...) ADD_RULE(also_run_in, pattern, __COUNTER__, __VA_ARGS__)

#define ADD_RULE(kind, pattern, number, ...)                                                       \
    static const bool RULE_NAME(number) =                                                          \
        rlxtest::add_rule(rlxtest::Rule::kind, __FILE__, pattern, {__VA_ARGS__})
#define RULE_NAME(number) rule_##number

#endif

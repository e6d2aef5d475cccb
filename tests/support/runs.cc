/* The main() of the GoogleTest programs. A run is the tests that CTest starts in one process.
 *
 * Usage: PROGRAM [--gtest_...]   as any such program
 *        PROGRAM --list          prints a line for each run, which Discover.cmake reads
 *        PROGRAM RUN             runs those tests; the caller sets the run's variables */
#include "support/runs.h"

#include <algorithm>
#include <cstring>
#include <fnmatch.h>
#include <gtest/gtest.h>
#include <set>
#include <stdexcept>

namespace rlxtest {
namespace {

using Words = std::vector<std::string>;

struct StatedRule {
    Rule kind;
    std::string file, pattern;
    Environment environment;
    bool has_matched;
};

struct Run {
    std::string name, labels, variables, filter;
};

std::vector<StatedRule> &rules()
{
    static std::vector<StatedRule> all;
    return all;
}

Words split(const std::string &text, char separator)
{
    Words words;
    for (size_t at = 0, end = 0; at < text.size(); at = end + 1) {
        end = std::min(text.find(separator, at), text.size());
        if (end > at)
            words.push_back(text.substr(at, end - at));
    }
    return words;
}

bool has(const std::string &text, const char *part) { return text.find(part) != std::string::npos; }

bool matches_any(const std::string &patterns, const std::string &test)
{
    for (const std::string &pattern : split(patterns, ':'))
        if (fnmatch(pattern.c_str(), test.c_str(), 0) == 0)
            return true;
    return false;
}

bool matches(const std::string &pattern, const std::string &test)
{
    const size_t minus = std::min(pattern.find('-'), pattern.size());
    return matches_any(pattern.substr(0, minus), test) &&
           !(minus < pattern.size() && matches_any(pattern.substr(minus + 1), test));
}

bool build_has(Needs needs)
{
    const bool available[] = {true, RLXTEST_HAS_SIMULATOR, RLXTEST_HAS_UCX, RLXTEST_HAS_OFI,
                              RLXTEST_HAS_MPI};
    return available[static_cast<int>(needs)];
}

/* The run's name is `prefix`, then its environment's, then its labels. */
void add_to_run(std::vector<Run> &runs, const std::string &test, const std::string &prefix,
                const Environment &environment, std::string labels)
{
    if (!build_has(environment.needs))
        return;
    Run wanted = {prefix + environment.name, "", environment.variables, ""};
    labels.append(" ").append(environment.labels);
    const Words words = split(labels, ' ');
    for (const std::string &label : std::set<std::string>(words.begin(), words.end())) {
        wanted.labels += label + " ";
        wanted.name += "." + label;
    }

    size_t i = 0;
    while (i < runs.size() && runs[i].name != wanted.name)
        i++;
    if (i == runs.size())
        runs.push_back(wanted);
    if (runs[i].variables != wanted.variables)
        throw std::logic_error("two environments give a run the name " + wanted.name);
    runs[i].filter += test + ":";
}

void add_test(std::vector<Run> &runs, const std::string &test, const std::string &file)
{
    std::vector<Environment> environments, extras;
    std::string labels;
    for (StatedRule &rule : rules()) {
        if (rule.file != file || !matches(rule.pattern, test))
            continue;
        rule.has_matched = true;
        if (rule.kind == Rule::label)
            labels.append(" ").append(rule.environment.labels);
        else
            (rule.kind == Rule::run_in ? environments : extras).push_back(rule.environment);
    }

    const bool needs_gpu = has(labels, "gpu-") || has(file, "host/gpu/") ||
                           matches_any("*[/_]device:*/device_*", test);
    if (needs_gpu && !has(labels, "gpu-") && !has(file, "/simulated/"))
        labels += " gpu-ranks";

    const size_t start = file.rfind('/') + 1;
    const std::string side = needs_gpu ? "device." : "";
    const std::string stem = file.substr(start, file.rfind("_test.") - start);
    if (environments.empty())
        add_to_run(runs, test, side + stem, {"", ""}, labels);
    for (const Environment &environment : environments)
        add_to_run(runs, test, side, environment, labels);
    for (const Environment &environment : extras)
        add_to_run(runs, test, side, environment, "");
}

std::vector<Run> find_runs()
{
    const testing::UnitTest &program = *testing::UnitTest::GetInstance();
    std::vector<Run> runs;
    for (int i = 0; i < program.total_test_suite_count(); i++) {
        const testing::TestSuite &suite = *program.GetTestSuite(i);
        for (int j = 0; j < suite.total_test_count(); j++) {
            const testing::TestInfo &test = *suite.GetTestInfo(j);
            add_test(runs, std::string(suite.name()) + "." + test.name(), test.file());
        }
    }
    /* Only a build with the simulated GPU has all the tests. */
    for (const StatedRule &rule : rules())
        if (!rule.has_matched && build_has(Needs::simulator))
            throw std::logic_error("no test in " + rule.file + " matches " + rule.pattern);
    return runs;
}

int run_or_list(const char *argument)
{
    const std::vector<Run> runs = find_runs();
    if (argument && strcmp(argument, "--list") == 0) {
        for (const Run &run : runs)
            printf("%s|%s|%s\n", run.name.c_str(), run.labels.c_str(), run.variables.c_str());
        return 0;
    }
    /* A death test, and split_cases.cmake, add a filter to a run's command. */
    if (!argument || testing::GTEST_FLAG(filter) != "*")
        return RUN_ALL_TESTS();
    for (const Run &run : runs) {
        if (run.name == argument) {
            testing::GTEST_FLAG(filter) = run.filter;
            return RUN_ALL_TESTS();
        }
    }
    throw std::logic_error("there is no such run; --list names them");
}

} // namespace

bool add_rule(Rule kind, const char *file, const char *pattern,
              std::initializer_list<Environment> environments)
{
    for (const Environment &environment : environments)
        rules().push_back({kind, file, pattern, environment, false});
    return true;
}

} // namespace rlxtest

int main(int argc, char **argv)
{
    testing::InitGoogleTest(&argc, argv);
    try {
        return rlxtest::run_or_list(argc > 1 ? argv[1] : nullptr);
    } catch (const std::logic_error &error) {
        fprintf(stderr, "%s\n", error.what());
        return 2;
    }
}

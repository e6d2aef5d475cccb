#include "bench.h"

int main(int argc, char **argv) { return perf_indexed_main(false, argc, argv); }

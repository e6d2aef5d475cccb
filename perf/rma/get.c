#include "bench.h"

int main(int argc, char **argv) { return perf_transfer_main(false, argc, argv); }

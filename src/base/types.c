#include "base/types.h"

const rlx_type_info rlx_types[rlxNumTypes] = {
    [rlxInt8] = {"int8", 1, false},
    [rlxUint8] = {"uint8", 1, false},
    [rlxInt32] = {"int32", 4, false},
    [rlxUint32] = {"uint32", 4, false},
    [rlxInt64] = {"int64", 8, false},
    [rlxUint64] = {"uint64", 8, false},
    [rlxFloat16] = {"float16", 2, true},
    [rlxFloat32] = {"float32", 4, true},
    [rlxFloat64] = {"float64", 8, true},
    [rlxBfloat16] = {"bfloat16", 2, true},
    [rlxFloat8e4m3] = {"float8e4m3", 1, true},
    [rlxFloat8e5m2] = {"float8e5m2", 1, true},
};

const char *const rlx_op_names[RLX_OP_COUNT] = {
    [RLX_OP_SUM] = "sum",         [RLX_OP_PROD] = "prod",
    [RLX_OP_MAX] = "max",         [RLX_OP_MIN] = "min",
    [RLX_OP_AVG] = "avg",         [RLX_OP_PREMUL] = "pre-multiplied sum",
    [RLX_OP_AND] = "bitwise and", [RLX_OP_OR] = "bitwise or",
    [RLX_OP_XOR] = "bitwise xor",
};

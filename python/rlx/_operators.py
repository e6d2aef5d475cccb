"""How the types that rlx lacks are reduced as ones that it has."""

from ._library import Op

# Bytes of 0 or 1, which must stay so.
FOR_BOOL = {
    Op.SUM: Op.MAX,
    Op.PROD: Op.MIN,
    Op.MAX: Op.MAX,
    Op.MIN: Op.MIN,
    Op.AND: Op.AND,
    Op.OR: Op.OR,
    Op.XOR: Op.XOR,
}

# Pairs of floats.
FOR_COMPLEX = {Op.SUM: Op.SUM, Op.AVG: Op.AVG}

FOR_NATIVE = {op: op for op in Op}

"""Every operation of the graph, and the sets that the other parts ask about."""

from enum import StrEnum, auto


class Op(StrEnum):
    """A comment names the property of `Node` that holds the operation's detail."""

    LOAD = auto()  # buffer
    CONSTANT = auto()  # value
    SCALAR = auto()  # parameter
    SIZE = auto()  # term
    # Counts along its one axis.
    IOTA = auto()
    # Counts along its last axis, a `SpanAxis`. Takes the start and the stop of each row.
    SPAN = auto()  # whether it is batch-invariant
    # In no traced graph: a value that a kernel's template supplies.
    GIVEN = auto()  # parameter

    RESHAPE = auto()
    VIEW = auto()  # walks
    TRANSPOSE = auto()  # order
    CONCAT = auto()  # axis
    # Takes the table, then the ids.
    GATHER = auto()  # axis
    # Takes the table, then ids for one or more of its axes. Ids have the node's rank, with a size
    # of 1 where they do not vary.
    TAKE = auto()  # axis, the first
    # The same bits as the node's own type.
    BITCAST = auto()
    # They keep their axis. Over a span, its start and stop follow, shaped as ids are.
    SUM = auto()  # axis
    MAX = auto()  # axis
    # Takes two operands, and over a span its start and stop too.
    EINSUM = auto()  # contraction
    # Along the last axis: the running sums; the places of the largest, best first.
    CUMSUM = auto()
    TOP_K = auto()

    # Bytes to values.
    DECODE = auto()  # element
    # Takes the values, and for each its block's largest magnitude after the block's divisor, or
    # after its e8m0 byte where the format `divides_exactly`.
    ENCODE = auto()  # format
    # Codes, as floats that are whole numbers, to bytes.
    PACK = auto()  # element
    # Takes its operands, and with groups each row's matrix.
    PRODUCT = auto()  # product
    # Each row's group, or -1. Takes the groups' rows and offsets.
    FIND_GROUP = auto()
    # In no graph: it shows the result of an `@mg.kernel` to an observer of the reference.
    KERNEL = auto()  # value, its tolerance

    # The rest are elementwise, over inputs of the node's own shape.
    CAST = auto()
    WHERE = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    NEGATE = auto()
    ABS = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    FLOOR_DIVIDE = auto()
    REMAINDER = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    INVERT = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    SQRT = auto()
    RSQRT = auto()
    EXP = auto()
    EXP2 = auto()
    LOG = auto()
    LOG1P = auto()
    SIN = auto()
    COS = auto()
    ROUND = auto()
    FLOOR = auto()
    CEIL = auto()
    TANH = auto()
    SIGMOID = auto()
    SILU = auto()
    GELU_ERF = auto()
    GELU_TANH = auto()
    E4M3_CODE = auto()
    E4M3_VALUE = auto()
    E8M0_VALUE = auto()
    E8M0_RCEIL = auto()  # element
    E8M0_FLOOR = auto()  # element


# The same at every position.
UNIFORM = frozenset({Op.CONSTANT, Op.SCALAR, Op.SIZE})
LEAVES = UNIFORM | {Op.LOAD, Op.IOTA, Op.SPAN, Op.GIVEN}
MOVES = frozenset({Op.RESHAPE, Op.VIEW, Op.TRANSPOSE})
LOOKUPS = frozenset({Op.GATHER, Op.TAKE})
REDUCTIONS = frozenset({Op.SUM, Op.MAX})
# Each element comes from all of an axis.
REDUCING = REDUCTIONS | {Op.EINSUM}
# Each has a kernel of its own.
SCANS = frozenset({Op.CUMSUM, Op.TOP_K})

COMPARISONS = frozenset({Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.NOT_EQUAL})
BITWISE = frozenset({Op.AND, Op.OR, Op.XOR, Op.INVERT})
ON_INTEGERS = frozenset({Op.FLOOR_DIVIDE, Op.REMAINDER, Op.SHIFT_LEFT, Op.SHIFT_RIGHT})
ON_ANY_NUMBER = frozenset(
    {Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.NEGATE, Op.ABS, Op.MINIMUM, Op.MAXIMUM}
)
# They differ from the reference, within the bounds in `reference/error_bounds.py`.
APPROXIMATIONS = frozenset(
    {Op.RSQRT, Op.EXP, Op.EXP2, Op.LOG, Op.LOG1P, Op.SIN, Op.COS}
    | {Op.TANH, Op.SIGMOID, Op.SILU, Op.GELU_ERF, Op.GELU_TANH}
)
ON_FLOATS = APPROXIMATIONS | {Op.DIVIDE, Op.SQRT, Op.ROUND, Op.FLOOR, Op.CEIL}
ON_SCALES = frozenset({Op.E4M3_CODE, Op.E4M3_VALUE, Op.E8M0_VALUE, Op.E8M0_RCEIL, Op.E8M0_FLOOR})
ELEMENTWISE = (
    COMPARISONS
    | BITWISE
    | ON_INTEGERS
    | ON_ANY_NUMBER
    | ON_FLOATS
    | ON_SCALES
    | {Op.CAST, Op.WHERE}
)

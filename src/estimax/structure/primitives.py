"""What is known about JAX's primitives. One that is not listed is assumed to do anything."""

ELEMENTWISE = frozenset(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max
    min mul ne neg nextafter not one_minus_square or polygamma polynomial pow real
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh tanpi xor
    zeta""".split()
)
REDUCTIONS = frozenset("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or".split())

# These move values about, and treat every axis alike that they neither change nor name.
_MOVES = frozenset(
    """broadcast_in_dim transpose squeeze stack unstack split concatenate slice dynamic_slice
    dynamic_update_slice rev tile pad reshape""".split()
)
REARRANGEMENTS = _MOVES | frozenset(
    "sort top_k argmax argmin cumsum cumprod cummax cummin cumlogsumexp".split()
)
COPIES = _MOVES | {"gather"}  # each entry of a result is one of an operand, whatever their values
SCATTERS = frozenset("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max".split())
INDEXING = SCATTERS | {"gather", "dynamic_slice"}

# These work on square matrices in the last two axes.
FACTORISATIONS = frozenset("cholesky eigh lu lu_pivots_to_permutation triangular_solve".split())

# These have derivatives of every order in both modes, accept `vmap`, and take any float type.
ORDINARY = (
    ELEMENTWISE | REDUCTIONS | REARRANGEMENTS | INDEXING | FACTORISATIONS | {"dot_general", "iota"}
)

CORNERS = frozenset("abs sign max min".split())  # likely to make a kink
KINKS = CORNERS | frozenset(  # able to make a kink or a cliff
    """clamp lt le gt ge lt_to le_to floor ceil round rem sort top_k sqrt pow reduce_max reduce_min
    cummax cummin argmax argmin pure_callback""".split()
)
STEEP = frozenset("pow sqrt rsqrt".split())  # finite at 0, with an infinite slope there

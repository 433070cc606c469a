"""Element-wise and random ops."""

from sdjax.importers.samediff.entries import custom, legacy
from sdjax.importers.samediff.flat import Family

ELEMENTWISE = (
    *legacy(Family.TRANSFORM_FLOAT, "sqrt=1 rsqrt=3"),
    *legacy(
        Family.TRANSFORM_SAME,
        "abs=0 sign=1 neg=3 round=4 timesoneminus:times_one_minus=5 cube=6 oneminus:one_minus=7 "
        "Reciprocal:reciprocal=11 square=12 ceil=17 floor=18",
    ),
    *legacy(Family.TRANSFORM_BOOL, "isinf:is_infinite=1 isnan:is_nan=2 isfinite:is_finite=3 bool_not:logical_not"),
    *legacy(
        Family.TRANSFORM_STRICT,
        "hardtanhderivative:hard_tanh_derivative=5 softsignderivative:softsign_derivative=7 cos=22 exp=23 log=24 "
        "sigmoid=26 sin=27 softplus=28 tanh=29 acos=30 asin=31 atan=32 hardtanh:hard_tanh=33 softsign=34 "
        "hard_sigmoid=36 rational_tanh=37 rectified_tanh=38 sinh=39 cosh=40 tan=41 selu=42 swish=43 log1p=44 erf=45 "
        "acosh=46 asinh=47 rint=48 logsigmoid:log_sigmoid=49 erfc=50 expm1=51 atanh=52 gelu=53 mish",
    ),
    *legacy(Family.TRANSFORM_STRICT, "setrange:set_range=25", floats="low high"),
    *legacy(Family.TRANSFORM_STRICT, "stabilize", floats="=0 =0 k"),
    *legacy(
        Family.TRANSFORM_SAME,
        "amax_pairwise amin_pairwise max_pairwise:maximum min_pairwise:minimum fmod copy:overwrite set:overwrite "
        "pow_pairwise:pow remainder RelativeError:relative_error oldeq",
        "x y",
    ),
    *legacy(Family.TRANSFORM_SAME, "BinaryRelativeError:binary_relative_error", "x y", floats="threshold"),
    *legacy(
        Family.TRANSFORM_SAME,
        "BinaryMinimalRelativeError:binary_minimal_relative_error",
        "x y",
        floats="relative_threshold absolute_threshold",
    ),
    *legacy(Family.TRANSFORM_SAME, "axpy", "x y", floats="alpha"),
    *legacy(Family.TRANSFORM_BOOL, "eps:eps_equals", "x y"),
    *legacy(Family.PAIRWISE_BOOL, "and:numeric_and or:numeric_or xor:numeric_xor", "x y", floats="comparable"),
    # A scalar op's number is its second input.
    *legacy(
        Family.SCALAR,
        "add_scalar:add sub_scalar:sub mul_scalar:mul div_scalar:div rdiv_scalar:rdiv rsub_scalar:rsub "
        "max_scalar:maximum scalar_min:minimum remainder_scalar:remainder=17 fmod_scalar:fmod=18 pow",
        "x y",
    ),
    *legacy(Family.SCALAR, "relu=39 relu6=40 step=41", "x cutoff"),
    *legacy(Family.SCALAR, "leakyrelu:leaky_relu=35 leakyreluderivative:leaky_relu_derivative", "x alpha"),
    *legacy(Family.SCALAR, "set_scalar:scalar_set replace_nans=37", "x value"),
    *legacy(Family.SCALAR, "log_x:log", "x base"),
    *legacy(
        Family.SCALAR_BOOL,
        "equals_scalar:eq notequals_scalar:neq lessthan_scalar:lt lessthanorequal_scalar:lte greaterthan_scalar:gt "
        "greaterthanorequal_scalar:gte",
        "x y",
    ),
    *legacy(
        Family.BROADCAST,
        "broadcastadd:broadcast_add broadcastsub:broadcast_sub broadcastrsub:broadcast_rsub broadcastmul:broadcast_mul "
        "broadcastdiv:broadcast_div broadcastrdiv:broadcast_rdiv broadcastcopy:broadcast_copy broadcast_max "
        "broadcast_min broadcast_amax broadcast_amin broadcast_equalto:broadcast_eq broadcast_notequal:broadcast_neq "
        "broadcast_lessthan:broadcast_lt broadcast_lessthanorequal:broadcast_lte broadcast_greaterthan:broadcast_gt "
        "broadcast_greaterthanorequal:broadcast_gte",
        "x y",
    ),
    *custom(
        "add subtract:sub reversesubtract:rsub multiply:mul divide:div reversedivide:rdiv -realdiv:div divide_no_nan "
        "floordiv:floor_div floormod:floor_mod mod Pow:pow maximum minimum squaredsubtract:squared_difference "
        "equals:eq not_equals:neq less:lt less_equal:lte greater:gt greater_equal:gte boolean_and:logical_and "
        "boolean_or:logical_or boolean_xor:logical_xor bitwise_and bitwise_or bitwise_xor -assign",
        "x y",
    ),
    *custom("identity stop_gradient boolean_not:logical_not toggle_bits:invert lgamma digamma crelu"),
    *custom("shift_bits:left_shift rshift_bits:right_shift", "x shift", ints="shift"),
    *custom("tf_atan2:atan2", "y x"),
    *custom("igamma igammac", "a x"),
    *custom("polygamma", "n x"),
    *custom("zeta", "x q"),
    *custom("betainc", "a b x"),
    *custom("compare_and_bitpack", "x threshold"),
    *custom("cast bitcast", ints="dtype"),
    *custom("ClipByValue:clip_by_value", "x low high", floats="low high"),
    *custom("-applygradientdescent:apply_gradient_descent", "x gradient learning_rate", floats="learning_rate"),
    *custom("elu", floats="alpha"),
    *custom("-relu -relu6 thresholdedrelu:thresholded_relu", floats="cutoff"),
    *custom("-lrelu:leaky_relu", floats="alpha"),
    *custom("prelu", "x alpha", ints="*shared_axes"),
    *custom("softmax log_softmax", ints="axis"),
    *custom("softmax_bp:softmax_derivative", "x wrt", ints="axis"),
    *custom("sigmoid_bp:sigmoid_derivative", "x wrt"),
    *custom("select", "condition x y"),
    *custom("mergeadd:merge_add -mergesum:merge_add mergeavg:merge_avg mergemax:merge_max", "*inputs"),
    *custom("mergemaxindex:merge_max_index", "*inputs", ints="dtype"),
    *custom("fake_quant_with_min_max_args", ints="num_bits", floats="low high", bools="narrow_range"),
    *custom(
        "fake_quant_with_min_max_vars fake_quant_with_min_max_vars_per_channel",
        "x low high",
        ints="num_bits",
        floats="low high",
        bools="narrow_range",
    ),
)

# A legacy random op has its shape among its properties.
RANDOM = (
    *legacy(Family.RANDOM, "distribution_uniform:random_uniform", "", floats="min max"),
    *legacy(
        Family.RANDOM,
        "distribution_gaussian:random_normal distribution_lognormal:random_log_normal=10 "
        "distribution_truncated:random_normal_truncated=11",
        "",
        floats="mean stddev",
    ),
    *legacy(Family.RANDOM, "distribution_bernoulli:random_bernoulli", "", floats="p"),
    *legacy(Family.RANDOM, "distribution_binomial:random_binomial=8", "", floats="n_trials p"),
    *custom("randomuniform:uniform_of_shape", "shape min max", ints="dtype", floats="min max"),
    *custom("randomnormal:normal_of_shape -random_normal:normal_of_shape", "shape", floats="mean stddev"),
    *custom("random_exponential:exponential_of_shape", "shape", floats="rate"),
    *custom("random_bernoulli:bernoulli_of_shape", "shape", floats="p"),
    *custom("-random_gamma", "shape alpha beta"),
    *custom("-random_poisson", "shape rate"),
    *custom("random_shuffle"),
    *custom("-random_crop", "x shape"),
)

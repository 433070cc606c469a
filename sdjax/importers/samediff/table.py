"""Java's ops that are one of ours, for reading and for writing. `entries.py` explains the notation.

What does not fit the notation, and where Java computes something else than our op, is in `rules/` for reading, and
in `serde/samediff/rules/` for writing.
"""

from collections.abc import Iterator
from typing import Any

from sdjax.importers.samediff.entries import JavaOp
from sdjax.importers.samediff.flat import Family


def _custom(names: str, inputs: str = "x", **more: Any) -> Iterator[JavaOp]:
    """Each of `names` is `java`, or `java:ours` where the two differ. A leading "-" marks one that is only read."""
    for word in names.split():
        name, _, op = word.lstrip("-").partition(":")
        fields: dict[str, Any] = {"writable": word[0] != "-", **more}
        yield JavaOp(name, op or name, inputs, **fields)


def _legacy(family: Family, names: str, inputs: str = "x", **more: Any) -> Iterator[JavaOp]:
    """The same, with `=number` after each that can be written."""
    for word in names.split():
        name, _, number = word.partition("=")
        yield from _custom(name, inputs, family=family, number=int(number or 0), writable=bool(number), **more)


_ELEMENTWISE = (
    *_legacy(Family.TRANSFORM_FLOAT, "sqrt=1 rsqrt=3"),
    *_legacy(
        Family.TRANSFORM_SAME,
        "abs=0 sign=1 neg=3 round=4 timesoneminus:times_one_minus=5 cube=6 oneminus:one_minus=7 "
        "Reciprocal:reciprocal=11 square=12 ceil=17 floor=18",
    ),
    *_legacy(Family.TRANSFORM_BOOL, "isinf:is_infinite=1 isnan:is_nan=2 isfinite:is_finite=3 bool_not:logical_not"),
    *_legacy(
        Family.TRANSFORM_STRICT,
        "hardtanhderivative:hard_tanh_derivative=5 softsignderivative:softsign_derivative=7 cos=22 exp=23 log=24 "
        "sigmoid=26 sin=27 softplus=28 tanh=29 acos=30 asin=31 atan=32 hardtanh:hard_tanh=33 softsign=34 "
        "hard_sigmoid=36 rational_tanh=37 rectified_tanh=38 sinh=39 cosh=40 tan=41 selu=42 swish=43 log1p=44 erf=45 "
        "acosh=46 asinh=47 rint=48 logsigmoid:log_sigmoid=49 erfc=50 expm1=51 atanh=52 gelu=53 mish",
    ),
    *_legacy(Family.TRANSFORM_STRICT, "setrange:set_range=25", floats="low high"),
    *_legacy(Family.TRANSFORM_STRICT, "stabilize", floats="=0 =0 k"),
    *_legacy(
        Family.TRANSFORM_SAME,
        "amax_pairwise amin_pairwise max_pairwise:maximum min_pairwise:minimum fmod copy:overwrite set:overwrite "
        "pow_pairwise:pow remainder RelativeError:relative_error oldeq",
        "x y",
    ),
    *_legacy(Family.TRANSFORM_SAME, "BinaryRelativeError:binary_relative_error", "x y", floats="threshold"),
    *_legacy(
        Family.TRANSFORM_SAME,
        "BinaryMinimalRelativeError:binary_minimal_relative_error",
        "x y",
        floats="relative_threshold absolute_threshold",
    ),
    *_legacy(Family.TRANSFORM_SAME, "axpy", "x y", floats="alpha"),
    *_legacy(Family.TRANSFORM_BOOL, "eps:eps_equals", "x y"),
    *_legacy(Family.PAIRWISE_BOOL, "and:numeric_and or:numeric_or xor:numeric_xor", "x y", floats="comparable"),
    # A scalar op's number is its second input.
    *_legacy(
        Family.SCALAR,
        "add_scalar:add sub_scalar:sub mul_scalar:mul div_scalar:div rdiv_scalar:rdiv rsub_scalar:rsub "
        "max_scalar:maximum scalar_min:minimum remainder_scalar:remainder=17 fmod_scalar:fmod=18 pow",
        "x y",
    ),
    *_legacy(Family.SCALAR, "relu=39 relu6=40 step=41", "x cutoff"),
    *_legacy(Family.SCALAR, "leakyrelu:leaky_relu=35 leakyreluderivative:leaky_relu_derivative", "x alpha"),
    *_legacy(Family.SCALAR, "set_scalar:scalar_set replace_nans=37", "x value"),
    *_legacy(Family.SCALAR, "log_x:log", "x base"),
    *_legacy(
        Family.SCALAR_BOOL,
        "equals_scalar:eq notequals_scalar:neq lessthan_scalar:lt lessthanorequal_scalar:lte greaterthan_scalar:gt "
        "greaterthanorequal_scalar:gte",
        "x y",
    ),
    *_legacy(
        Family.BROADCAST,
        "broadcastadd:broadcast_add broadcastsub:broadcast_sub broadcastrsub:broadcast_rsub broadcastmul:broadcast_mul "
        "broadcastdiv:broadcast_div broadcastrdiv:broadcast_rdiv broadcastcopy:broadcast_copy broadcast_max "
        "broadcast_min broadcast_amax broadcast_amin broadcast_equalto:broadcast_eq broadcast_notequal:broadcast_neq "
        "broadcast_lessthan:broadcast_lt broadcast_lessthanorequal:broadcast_lte broadcast_greaterthan:broadcast_gt "
        "broadcast_greaterthanorequal:broadcast_gte",
        "x y",
    ),
    *_custom(
        "add subtract:sub reversesubtract:rsub multiply:mul divide:div reversedivide:rdiv -realdiv:div divide_no_nan "
        "floordiv:floor_div floormod:floor_mod mod Pow:pow maximum minimum squaredsubtract:squared_difference "
        "equals:eq not_equals:neq less:lt less_equal:lte greater:gt greater_equal:gte boolean_and:logical_and "
        "boolean_or:logical_or boolean_xor:logical_xor bitwise_and bitwise_or bitwise_xor -assign",
        "x y",
    ),
    *_custom("identity stop_gradient boolean_not:logical_not toggle_bits:invert lgamma digamma crelu"),
    *_custom("shift_bits:left_shift rshift_bits:right_shift", "x shift", ints="shift"),
    *_custom("tf_atan2:atan2", "y x"),
    *_custom("igamma igammac", "a x"),
    *_custom("polygamma", "n x"),
    *_custom("zeta", "x q"),
    *_custom("betainc", "a b x"),
    *_custom("compare_and_bitpack", "x threshold"),
    *_custom("cast bitcast", ints="dtype"),
    *_custom("ClipByValue:clip_by_value", "x low high", floats="low high"),
    *_custom("-applygradientdescent:apply_gradient_descent", "x gradient learning_rate", floats="learning_rate"),
    *_custom("elu", floats="alpha"),
    *_custom("-relu -relu6 thresholdedrelu:thresholded_relu", floats="cutoff"),
    *_custom("-lrelu:leaky_relu", floats="alpha"),
    *_custom("prelu", "x alpha", ints="*shared_axes"),
    *_custom("softmax log_softmax", ints="axis"),
    *_custom("softmax_bp:softmax_derivative", "x wrt", ints="axis"),
    *_custom("sigmoid_bp:sigmoid_derivative", "x wrt"),
    *_custom("select", "condition x y"),
    *_custom("mergeadd:merge_add -mergesum:merge_add mergeavg:merge_avg mergemax:merge_max", "*inputs"),
    *_custom("mergemaxindex:merge_max_index", "*inputs", ints="dtype"),
    *_custom("fake_quant_with_min_max_args", ints="num_bits", floats="low high", bools="narrow_range"),
    *_custom(
        "fake_quant_with_min_max_vars fake_quant_with_min_max_vars_per_channel",
        "x low high",
        ints="num_bits",
        floats="low high",
        bools="narrow_range",
    ),
)

# A legacy reduction has its axes in a field of its own.
_REDUCTIONS = (
    *_legacy(
        Family.REDUCE_FLOAT,
        "reduce_mean=0 amean=1 reduce_norm1:norm1=2 reduce_norm2:norm2=3 reduce_normmax:normmax=4 "
        "reduce_sqnorm:squared_norm=7 entropy logentropy:log_entropy shannonentropy:shannon_entropy",
        "x axis",
    ),
    *_legacy(Family.REDUCE_SAME, "reduce_sum=0 reduce_max=1 reduce_min=2 reduce_prod=3 asum=4 amax=5 amin=6", "x axis"),
    *_legacy(Family.REDUCE_LONG, "countNonZero:count_non_zero=0 countZero:count_zero=1", "x axis"),
    *_legacy(Family.REDUCE_BOOL, "any:reduce_any=0 all:reduce_all=1 hasnan:has_nan hasinf:has_inf", "x axis"),
    *_legacy(Family.INDEX_REDUCE, "imax:argmax imin:argmin iamax iamin", "x axis"),
    *_legacy(Family.SUMMARYSTATS, "var:variance=0 std:standard_deviation=1", "x axis"),
    *_legacy(
        Family.REDUCE_3,
        "manhattan:manhattan_distance euclidean:euclidean_distance cosinesimilarity:cosine_similarity dot "
        "equals_with_eps:count_not_close cosinedistance:cosine_distance jaccarddistance:jaccard_distance "
        "hammingdistance:hamming_distance",
        "x y axis",
    ),
    *_custom(
        "-reduce_sum -reduce_prod -reduce_mean -reduce_max -reduce_min -reduce_norm1:norm1 -reduce_norm2:norm2 "
        "-reduce_norm_max:normmax -reduce_sqnorm:squared_norm moments",
        "x axis",
        ints="*axis",
        floats="keepdims",
        bools="keepdims",
    ),
    *_custom(
        "-reduce_variance:variance -reduce_stdev:standard_deviation",
        "x axis",
        ints="*axis",
        floats="keepdims bias_corrected=0",
        bools="keepdims bias_corrected",
    ),
    *_custom("reduce_logsumexp:log_sum_exp", "x axis", ints="*axis", floats="keepdims"),
    *_custom("argmax argmin -argamax:iamax -argamin:iamin", "x axis", ints="*axis", bools="keepdims"),
    *_custom("standardize -ismax:is_max", "x axis", ints="*axis"),
    *_custom("cumsum cumprod", "x axis", ints="exclusive reverse *axis"),
    *_custom("zero_fraction is_non_decreasing is_strictly_increasing l2_loss"),
    *_custom("clipbynorm:clip_by_norm -clipbyavgnorm:clip_by_avg_norm", ints="*axis", floats="clip_value"),
    *_custom("-normalize_moments", "counts sums squares", floats="shift"),
    *_custom("-evaluate_reduction_shape:reduction_shape", "shape axis", bools="keepdims"),
    *_custom("segment_sum segment_prod segment_mean segment_max segment_min", "data segment_ids"),
    *_custom(
        "unsorted_segment_sum unsorted_segment_prod unsorted_segment_mean unsorted_segment_sqrt_n "
        "unsorted_segment_max unsorted_segment_min",
        "data segment_ids num_segments",
        ints="num_segments",
    ),
    *_custom("top_k", "x k", ints="k", bools="sorted"),
    *_custom("-in_top_k", "predictions targets k", ints="k"),
    *_custom("nth_element", "x n", ints="reverse"),
    *_custom("histogram_fixed_width", "values value_range nbins", ints="nbins"),
    *_custom("confusion_matrix", "labels predictions weights", ints="num_classes"),
)

_WEIGHTED = "predictions weights labels"
_LOSSES = (
    *_custom(
        "mean_sqerr_loss:mean_squared_error absolute_difference_loss:absolute_difference hinge_loss "
        "mean_pairwssqerr_loss:mean_pairwise_squared_error",
        _WEIGHTED,
        ints="loss_reduce",
    ),
    *_custom("huber_loss", _WEIGHTED, ints="loss_reduce", floats="delta"),
    *_custom("log_loss", _WEIGHTED, ints="loss_reduce", floats="epsilon"),
    *_custom("cosine_distance_loss", _WEIGHTED, ints="loss_reduce axis"),
    *_custom("log_poisson_loss:log_poisson", "log_predictions weights labels", ints="loss_reduce full"),
    *_custom(
        "sigm_cross_entropy_loss:sigmoid_cross_entropy softmax_cross_entropy_loss:softmax_cross_entropy",
        "logits weights labels",
        ints="loss_reduce",
        floats="label_smoothing",
    ),
    *_custom("softmax_cross_entropy_loss_with_logits:softmax_cross_entropy_with_logits", "logits labels", ints="axis"),
    *_custom("sparse_softmax_cross_entropy_loss_with_logits:sparse_softmax_cross_entropy", "labels logits"),
    *_custom("-weighted_cross_entropy_with_logits", "labels logits weights"),
    *_custom("-ctc_loss", "labels logits label_lengths logit_lengths", ints="blank_index"),
)

_MATRICES = (
    *_custom("matmul:mmul", "x y", ints="transpose_x transpose_y transpose_z", floats="=1.0 =0.0"),
    *_custom("xw_plus_b:linear relu_layer", "x weights bias"),
    *_custom("cross", "a b"),
    *_custom("diag diag_part matrix_diag matrix_diag_part trace cholesky logdet"),
    *_custom("matrix_determinant log_matrix_determinant matrix_inverse"),
    *_custom("matrix_set_diag:set_diag", "x diagonal"),
    *_custom("matrix_band_part", "x min_lower max_upper", ints="min_lower max_upper"),
    *_custom("triu", ints="diagonal"),
    *_custom("tri", "", ints="rows columns diagonal"),
    *_custom("-lu", ints="permutation_dtype"),
    *_custom("-svd", ints="full_uv compute_uv switch_num"),
    *_custom("-qr:qr_by_reflections", bools="full"),
    *_custom("solve", "matrix rhs", bools="adjoint"),
    *_custom("triangular_solve", "matrix rhs", bools="lower adjoint"),
    *_custom("-lstsq", "matrix rhs", floats="l2_regularizer", bools="fast"),
)

_SHAPES = (
    *_custom("shape_of size rank is_numeric_tensor invert_permutation zeroslike:zeros_like ones_as:ones_like"),
    *_custom("unique unique_with_counts"),
    *_custom("size_at", ints="axis"),
    *_custom("-shapes_of parallel_stack ParallelConcat:parallel_concat", "*inputs"),
    *_custom("stack concat", "*inputs", ints="axis=0"),
    *_custom("-meshgrid", "*inputs", ints="cartesian"),
    *_custom("unstack", ints="axis"),
    *_custom("split_v", "x sizes axis", ints="axis"),
    *_custom("permute -transpose:permute", "x axes", ints="*axes"),
    *_custom("squeeze reverse -reverse_v2:reverse", "x axis", ints="*axis"),
    *_custom("expand_dims", "x axis", ints="axis[1]"),
    *_custom("tile", "x repeat", ints="*repeat"),
    *_custom("broadcast_to", "x shape"),
    *_custom("-create", "shape"),
    *_custom("fill", "shape", floats="value"),
    *_custom("-broadcast_dynamic_shape -broadcastgradientargs:broadcast_gradient_args", "x_shape y_shape"),
    *_custom("reverse_sequence", "x seq_lengths", ints="seq_axis batch_axis"),
    *_custom("roll", "x shift axis", ints="shift *axis"),
    *_custom("gather", "x indices axis", ints="axis *indices"),
    *_custom("gather_nd", "x indices"),
    *_custom("-embedding_lookup", "x indices"),
    *_custom("onehot:one_hot", "indices depth", ints="axis depth", floats="on off"),
    *_custom("pad", "x padding", ints="mode", floats="constant"),
    *_custom("lin_space:linspace -linspace_random:linspace -linspace", "start stop number", floats="start stop"),
    *_custom(
        "scatter_add scatter_sub scatter_mul scatter_div scatter_max scatter_min -scatter_upd:scatter_update "
        "-scatter_update scatter_nd_add scatter_nd_sub scatter_nd_update",
        "ref indices updates",
    ),
    *_custom("scatter_nd", "indices updates shape"),
    *_custom("listdiff:set_difference", "x y"),
    *_custom("dynamic_partition", "x partitions", ints="num_partitions"),
    *_custom("space_to_batch_nd", "x blocks padding"),
    *_custom("batch_to_space_nd", "x blocks crops"),
    *_custom("-space_to_batch", "x padding", ints="blocks[1]"),
    *_custom("-batch_to_space", "x crops", ints="blocks[1]"),
)

_LAYERS = (
    *_custom("biasadd:bias_add", "x bias", bools="nchw"),
    *_custom("layer_norm", "x gain bias", ints="*axis", bools="channels_first=True"),
    *_custom("lrn:local_response_normalization", ints="depth", floats="bias alpha beta"),
    *_custom("dot_product_attention", "queries keys values mask", ints="scaled =0"),
    *_custom("multi_head_dot_product_attention", "queries keys values wq wk wv wo mask", ints="scaled =0"),
    *_custom("gru", "x h_last wx wh biases"),
    *_custom("gruCell:gru_cell", "x h_last ru_weight c_weight ru_bias c_bias"),
    *_custom("sru", "x weights bias initial_c mask"),
    *_custom("sruCell:sru_cell", "x c_last weights bias"),
    *_custom(
        "lstmBlockCell:lstm_cell",
        "x c_last y_last weights input_peephole_weights forget_peephole_weights output_peephole_weights bias",
        ints="=1",
        floats="forget_bias cell_clip",
    ),
    *_custom(
        "-lstmCell:projected_lstm_cell",
        "x y_last c_last weights r_weights peephole_weights projection_weights bias",
        floats="cell_clip projection_clip forget_bias",
    ),
    *_custom(
        "rgb_to_hsv hsv_to_rgb rgb_to_yiq yiq_to_rgb rgb_to_yuv yuv_to_rgb rgb_to_grs:rgb_to_grayscale", ints="axis"
    ),
    *_custom("adjust_contrast_v2:adjust_contrast -adjust_contrast", "x factor", floats="factor"),
    *_custom("adjust_hue", "x delta", ints="axis", floats="delta"),
    *_custom("adjust_saturation", "x factor", ints="axis", floats="factor"),
    *_custom(
        "resize_bilinear resize_nearest_neighbor", "x size", ints="size[2]", bools="align_corners half_pixel_centers"
    ),
    *_custom("resize_bicubic", "x size", bools="align_corners half_pixel_centers"),
    *_custom("resize_area", "x size", bools="align_corners"),
    *_custom("image_resize", "x size", ints="method", bools="preserve_aspect_ratio antialias"),
    *_custom("crop_and_resize", "image crop_boxes box_indices crop_out_size", ints="=0", floats="extrapolation_value"),
    *_custom("-draw_bounding_boxes", "images boxes colors"),
    *_custom(
        "-non_max_suppression -non_max_suppression_v3",
        "boxes scores max_out_size iou_threshold score_threshold",
        ints="max_out_size",
        floats="iou_threshold score_threshold",
    ),
)

# A legacy random op has its shape among its properties.
_RANDOM = (
    *_legacy(Family.RANDOM, "distribution_uniform:random_uniform", "", floats="min max"),
    *_legacy(
        Family.RANDOM,
        "distribution_gaussian:random_normal distribution_lognormal:random_log_normal=10 "
        "distribution_truncated:random_normal_truncated=11",
        "",
        floats="mean stddev",
    ),
    *_legacy(Family.RANDOM, "distribution_bernoulli:random_bernoulli", "", floats="p"),
    *_legacy(Family.RANDOM, "distribution_binomial:random_binomial=8", "", floats="n_trials p"),
    *_custom("randomuniform:uniform_of_shape", "shape min max", ints="dtype", floats="min max"),
    *_custom("randomnormal:normal_of_shape -random_normal:normal_of_shape", "shape", floats="mean stddev"),
    *_custom("random_exponential:exponential_of_shape", "shape", floats="rate"),
    *_custom("random_bernoulli:bernoulli_of_shape", "shape", floats="p"),
    *_custom("-random_gamma", "shape alpha beta"),
    *_custom("-random_poisson", "shape rate"),
    *_custom("random_shuffle"),
    *_custom("-random_crop", "x shape"),
)

ENTRIES = (*_ELEMENTWISE, *_REDUCTIONS, *_LOSSES, *_MATRICES, *_SHAPES, *_LAYERS, *_RANDOM)

# The names that older files, or other classes, have for an op.
ALIASES = {
    "mmul": "matmul",
    "stridedslice": "strided_slice",
    "clipbyvalue": "ClipByValue",
    "clip_by_value": "ClipByValue",
    "zeros_like": "zeroslike",
    "zeros_as": "zeroslike",
    "shape": "shape_of",
    "shape_n": "shapes_of",
    "tensormmul": "tensordot",
    "where": "Where",
    "resize_nearest": "resize_nearest_neighbor",
    "tensorarrayv3": "create_list",
    "tensorarrayconcatv3": "stack_list",
    **{f"tensorarray{verb}v3": f"{verb}_list" for verb in ("read", "write", "split", "gather", "scatter", "size")},
}

# The conditions, by Java's numbers. 10, which compares a magnitude for equality, is none of ours.
CONDITIONS = dict(
    enumerate(
        str.split(
            "eps_equals eps_not_equals less_than greater_than less_than_or_equal greater_than_or_equal abs_less_than "
            "abs_greater_than is_infinite is_nan abs_equals not_equals abs_greater_than_or_equal "
            "abs_less_than_or_equal is_finite not_finite"
        )
    )
)

_BY_NAME = {entry.name: entry for entry in ENTRIES}
_BY_KIND = {(entry.name, entry.family is Family.CUSTOM): entry for entry in ENTRIES}
FOR_OP = {entry.op: entry for entry in ENTRIES if entry.writable}


def entry_for(name: str, family: int) -> JavaOp | None:
    """Some names are both a legacy op and a custom one, with other arguments, or were one and then the other."""
    return _BY_KIND.get((name, family == Family.CUSTOM)) or _BY_NAME.get(name)

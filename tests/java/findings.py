"""Where sdjax and the recorded Java part ways, by the ids of the calls. Each is a strict expected failure."""

# A loaded file gives something else than Java did. docs/java-files.md lists these.
FILES = {
    "ifCond-3": "Java takes a branch that is only a constant whatever the condition",
    "cnn.maxPoolWithArgmax-0": "Java gives the input's shape, partly unwritten",
    "image.imageResize-16": "Java writes an image of one size into the memory of another",
    "math.entropy-1": "Java gives NaN for 0 ln 0",
    "transforms.custom.Svd-0": "the signs of singular vectors are arbitrary",
    "stridedSlice-0": "Java reads the wrong elements for a negative stride",
    "custom.Roll-2": "Java scrambles the elements unless the shift divides the size",
}


def _by_entry(entries):
    return {call: entry for entry, calls in entries.items() for call in calls.split()}


# Our method of the same name gives something else, with the first cell of its row in docs/java.md.
METHODS = _by_entry(
    {
        "Mixed dtypes": "math.mul-2 math.mul-4 math.div-3 math.add-3 math.add-4 math.add-5 math.pow-2 gte-2",
        "`sqrt`, `rsqrt` of integers": "math.sqrt-1",
        "`precise_gelu`": "nn.preciseGelu-0",
        "`prelu`, negative shared axes": "nn.prelu-1",
        "`floor_div` on integers": "math.floorDiv-1",
        "`floor_mod(x, number)`, `scalar_floor_mod`": "math.floorMod-2 scalarFloorMod-0",
        "`bits_hamming_distance`": "bitwise.bitsHammingDistance-0",
        "Cyclic shifts": "math.bitShiftRotl-0 math.bitShiftRotr-0 bitwise.bitRotl-0 bitwise.bitRotr-0 "
        "bitwise.leftShiftCyclic-0 bitwise.rightShiftCyclic-0",
        "`Conditions.equals`": "matchCondition-0",
        "`Conditions.eps_equals`": "matchCondition-16",
        "`Condition` on integers": "matchCondition-17",
        "SAME padding": "cnn.conv2d-2 cnn.deconv2d-2 cnn.maxPooling2d-3",
        "3-D pooling": "cnn.maxPooling3d-1 cnn.avgPooling3d-1",
        "`max_pool_with_argmax`": "cnn.maxPoolWithArgmax-0",
        "`col2im`": "cnn.col2Im-0",
        "`extract_image_patches` with SAME padding": "image.extractImagePatches-0",
        "`lstm_layer`": "rnn.lstmLayer-1 rnn.lstmLayer-3",
        "`image_resize` with `preserve_aspect_ratio`": "image.imageResize-16",
        "`non_max_suppression`": "image.nonMaxSuppression-0",
        "`iamax`, `iamin`": "math.iamax-0 math.iamin-0",
        "Means and norms of integers": "mean-3 norm2-1",
        "`entropy`, `log_entropy`, `shannon_entropy`, `log_loss`": "math.entropy-1",
        "`dot` and the distances": "math.euclideanDistance-3",
        "`confusion_matrix`": "math.confusionMatrix-3",
        "`softmax_cross_entropy`": "loss.softmaxCrossEntropy-4 loss.softmaxCrossEntropy-6",
        "`loss.cosine_distance`": "loss.cosineDistance-5",
        "`batch_mmul`": "batchMmul-0 batchMmul-1",
        "`tensor_mmul`": "tensorMmul-2",
        "`lu`, `svd`": "linalg.lu-0 linalg.svd-1",
        "`qr`": "linalg.qr-0 linalg.qr-1",
        "`rank`, the positions of `list_diff`": "rank-0 math.listDiff-0",
        "`range`": "range-2 range-4",
        "`sequence_mask`": "sequenceMask-1",
        "`strided_slice`, `roll`": "stridedSlice-0",
        "`dropout`, `dropout_inverted`": "nn.dropout-0",
    }
)

# Java's gradient is not that of its own forward op. Ours are checked against finite differences in tests/ops.
WRONG_GRADIENTS = set(
    str.split(
        "nn.hardTanhDerivative-0 nn.softsignDerivative-0 math.floorMod-0 math.mod-0 math.max-0 math.min-0 "
        "replaceWhere-0 clipByValue-0 custom.DivideNoNan-0 transforms.custom.FakeQuantWithMinMaxVars-0 "
        "transforms.pairwise.arithmetic.TruncateDivOp-0 cnn.avgPooling2d-3 cnn.localResponseNormalization-0 "
        "transforms.custom.DotProductAttention-0 rnn.lstmLayer-1 rnn.lstmLayer-5 rnn.lstmLayer-7 rnn.gru-0 "
        "image.cropAndResize-0 variance-3 math.euclideanDistance-3 cumsum-0 cumsum-1 cumsum-2 cumprod-0 cumprod-1 "
        "cumprod-2 math.clipByNorm-0 loss.cosineDistance-5 reduce.Mmul-0 math.cross-0 linalg.cross-0 "
        "math.matrixInverse-0 linspace-0 math.meshgrid-0 gather-2 gather-3 nn.pad-1 nn.pad-2 scatterDiv-0 "
        "scatterMul-0 dynamicStitch-0"
    )
)

# Cases of tests/ops whose written form gives something else in Java, or fails there.
CASES = _by_entry(
    {
        "written as it is outside training": "randomized_relu-1 dropout-0 dropout-1",
        "Java skips NaN": "maximum-5 amin_pairwise-2 reduce_max-6 max_pooling2d-3 unique-2 sort-1 argsort-1 top_k-4 "
        "top_k-5",
        "Java gives another number for what is not finite, or for 0 / 0": "remainder-1 log_loss-2 "
        "variance-3 fake_quant_with_min_max_vars-2",
        "it overflows in Java": "amax_pairwise-1 amin_pairwise-1 eps_equals-1 clip_by_norm-2 random_uniform-1 amin-2 "
        "iamax-0 iamin-0 unsorted_segment_max-1",
        "Java fails on empty results, and on a scalar as partitions": "argwhere-1 tile-1 top_k-6 dynamic_partition-2",
        "Java does not wrap a hue below 0": "hsv_to_rgb-1",
        "the signs of singular vectors are arbitrary": "svd-0 svd-1",
    }
)

"""Layers and image ops."""

from sdjax.importers.samediff.entries import custom

LAYERS = (
    *custom("biasadd:bias_add", "x bias", bools="nchw"),
    *custom("layer_norm", "x gain bias", ints="*axis", bools="channels_first=True"),
    *custom("lrn:local_response_normalization", ints="depth", floats="bias alpha beta"),
    *custom("dot_product_attention", "queries keys values mask", ints="scaled =0"),
    *custom("multi_head_dot_product_attention", "queries keys values wq wk wv wo mask", ints="scaled =0"),
    *custom("gru", "x h_last wx wh biases"),
    *custom("gruCell:gru_cell", "x h_last ru_weight c_weight ru_bias c_bias"),
    *custom("sru", "x weights bias initial_c mask"),
    *custom("sruCell:sru_cell", "x c_last weights bias"),
    *custom(
        "lstmBlockCell:lstm_cell",
        "x c_last y_last weights input_peephole_weights forget_peephole_weights output_peephole_weights bias",
        ints="=1",
        floats="forget_bias cell_clip",
    ),
    *custom(
        "-lstmCell:projected_lstm_cell",
        "x y_last c_last weights r_weights peephole_weights projection_weights bias",
        floats="cell_clip projection_clip forget_bias",
    ),
    *custom(
        "rgb_to_hsv hsv_to_rgb rgb_to_yiq yiq_to_rgb rgb_to_yuv yuv_to_rgb rgb_to_grs:rgb_to_grayscale", ints="axis"
    ),
    *custom("adjust_contrast_v2:adjust_contrast -adjust_contrast", "x factor", floats="factor"),
    *custom("adjust_hue", "x delta", ints="axis", floats="delta"),
    *custom("adjust_saturation", "x factor", ints="axis", floats="factor"),
    *custom(
        "resize_bilinear resize_nearest_neighbor", "x size", ints="size[2]", bools="align_corners half_pixel_centers"
    ),
    *custom("resize_bicubic", "x size", bools="align_corners half_pixel_centers"),
    *custom("resize_area", "x size", bools="align_corners"),
    *custom("image_resize", "x size", ints="method", bools="preserve_aspect_ratio antialias"),
    *custom("crop_and_resize", "image crop_boxes box_indices crop_out_size", ints="=0", floats="extrapolation_value"),
    *custom("-draw_bounding_boxes", "images boxes colors"),
    *custom(
        "-non_max_suppression -non_max_suppression_v3",
        "boxes scores max_out_size iou_threshold score_threshold",
        ints="max_out_size",
        floats="iou_threshold score_threshold",
    ),
)

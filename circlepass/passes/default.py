"""The default pipeline: each pass that keeps values and interface, and does not slow the target.

A rule's stage comes first. This order decides only between rules of one stage that fit the same
operator, and between model passes. Passes that are not listed run on request, ahead of these and by
name. Lowerings need no place here: the legalizer chooses among them all.
"""

# fmt: off
PIPELINE = (
    # One operator for a whole chain, before the rules below take the chain apart.
    "fuse_activation_function", "fuse_gelu", "fuse_hardswish", "fuse_prelu",
    "transform_min_max_to_relu6", "transform_min_relu_to_relu6", "remove_exp_from_activations",
    # Constants merge with each other before they move into weights, which are then rounded only
    # once.
    "fuse_mul_with_div", "merge_constants", "remove_unnecessary_add", "remove_unnecessary_mul",
    "remove_unnecessary_div", "transform_sqrt_div_to_rsqrt_mul",
    "remove_unnecessary_abs", "merge_into_gate",
    # Attention, while its copies still stand beside its products.
    "fuse_scaled_masked_softmax", "remove_repeated_kv_heads", "fuse_attention_heads",
    "remove_broadcast_before_arithmetic", "keep_transformer_in_xnnpack", "simplify_batch_matmul",
    "simplify_attention_masks", "hoist_attention_masks", "share_dynamic_sizes",
    # Equals merge before they are folded, so that each is folded once.
    "remove_unnecessary_cast", "common_subexpression_elimination", "remove_dead_code",
    "remove_duplicate_const",
    # What is hidden in composites and custom operators comes into view, and constants are worked
    # out.
    "inline_composites", "resolve_customop_max_pool_with_argmax", "resolve_customop_add",
    "resolve_customop_batchmatmul", "resolve_customop_matmul", "resolve_customop_splitv",
    "resolve_former_customop", "resolve_flex_operators", "resolve_flex_tensor_lists",
    "resolve_flex_spectra", "fold_constants", "fold_shape",
    # Scales and shifts move into the layers beside them.
    "fuse_horizontal_fc_layers", "fuse_add_to_fullyconnected_bias",
    "fuse_mul_to_fullyconnected_weights", "fuse_add_with_conv", "fuse_add_with_dwconv",
    "fuse_add_with_tconv", "fuse_add_with_fully_connected", "fuse_mul_with_conv",
    "fuse_mul_with_dwconv", "fuse_mul_with_tconv", "fuse_mul_with_fullyconnected",
    "fuse_batchnorm_with_conv", "fuse_batchnorm_with_dwconv", "fuse_batchnorm_with_tconv",
    "fuse_preactivation_batchnorm", "fuse_slice_with_tconv", "fuse_dilation", "fuse_pad_with_conv",
    "fuse_add_to_conv_bias", "fuse_mul_to_conv_weights", "share_fully_connected",
    # Copies cancel or go before what is left of them is rewritten as a RESHAPE.
    "cancel_transposes", "fuse_mean_with_mean", "fuse_transpose_with_mean",
    "fuse_reshape_with_fully_connected", "substitute_padv2_to_pad", "remove_redundant_reshape",
    "remove_redundant_transpose", "remove_unnecessary_reshape", "remove_unnecessary_slice",
    "remove_unnecessary_split", "remove_unnecessary_strided_slice", "remove_unnecessary_transpose",
    "substitute_expand_dims_to_reshape", "substitute_pack_to_reshape",
    "substitute_squeeze_to_reshape", "substitute_strided_slice_to_reshape",
    "substitute_transpose_to_reshape", "substitute_unpack_to_reshape",
    "fuse_channel_order", "forward_pad_to_conv",
    # Their stages put norms early. Of two rules for 1 / SQRT(x), the general one above goes first.
    "fuse_layernorm", "fuse_rmsnorm", "fuse_mul_with_rmsnorm", "fuse_rope", "fuse_rsqrt",
    "keep_group_norm_channels_last", "remove_redundant_quantize",
    # What gives the same integers goes before what requantizes.
    "simplify_integer_operands", "remove_float_islands", "fuse_integer_functions",
    # Work that no output needs.
    "compute_only_what_is_read", "remove_dead_channels", "reorder_attention_projections",
    # Layers move before they merge: a kernel that has taken in a pool cannot move any more.
    "remove_unnecessary_resize", "move_layers_to_small_tensors", "split_layers_over_concatenation",
    "move_functions_to_small_tensors", "merge_parallel_layers", "merge_consecutive_layers",
    "convolve_before_upsampling", "order_matrix_products",
    # They wait until the rules above have settled.
    "keep_norms_in_float16", "keep_sums_in_float16", "keep_masks_in_float16",
    "read_variables_first",
    # What only the file says, for the runtimes that go by it.
    "lower_operator_versions", "move_weights_inside", "correct_stored_sizes",
    "store_detection_sizes",
    "plan_memory",
)
# fmt: on

OPTIONAL = (
    "convolve_before_upsampling",
    "correct_stored_sizes",
    "hoist_attention_masks",
    "keep_group_norm_channels_last",
    "keep_masks_in_float16",
    "keep_norms_in_float16",
    "keep_sums_in_float16",
    "keep_transformer_in_xnnpack",
    "lower_operator_versions",
    "move_weights_inside",
    "plan_memory",
    "read_variables_first",
    "remove_exp_from_activations",
    "reorder_attention_projections",
    "store_detection_sizes",
)
"""These passes of the pipeline pay only on some runtimes. They run where a target lists them."""

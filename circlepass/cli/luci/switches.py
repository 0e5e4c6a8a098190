"""The names of luci's passes. Each is a pass in the registry."""

from circlepass.ops import names

O1 = names(
    """common_subexpression_elimination fold_add_v2 fold_cast fold_densify fold_dequantize
    fold_dwconv fold_fully_connected fold_gather fold_mul fold_reshape fold_shape
    fold_sparse_to_dense fold_squeeze forward_reshape_to_unaryop forward_transpose_op
    fuse_activation_function fuse_add_to_fullyconnected_bias fuse_add_with_conv
    fuse_add_with_fully_connected fuse_add_with_tconv fuse_batchnorm_with_conv
    fuse_batchnorm_with_dwconv fuse_batchnorm_with_tconv fuse_gelu fuse_horizontal_fc_layers
    fuse_instnorm fuse_mean_with_mean fuse_mul_to_fullyconnected_weights fuse_mul_with_conv
    fuse_mul_with_div fuse_mul_with_fullyconnected fuse_prelu fuse_rsqrt fuse_slice_with_tconv
    fuse_transpose_with_mean remove_redundant_reshape remove_redundant_transpose
    remove_unnecessary_add remove_unnecessary_cast remove_unnecessary_reshape
    remove_unnecessary_slice remove_unnecessary_split remove_unnecessary_strided_slice
    remove_unnecessary_transpose replace_non_const_fc_with_batch_matmul replace_with_fc_gelu_fc
    resolve_customop_add resolve_customop_batchmatmul resolve_customop_matmul
    resolve_customop_max_pool_with_argmax resolve_customop_splitv
    substitute_expand_dims_to_reshape substitute_pack_to_reshape substitute_padv2_to_pad
    substitute_splitv_to_split substitute_squeeze_to_reshape substitute_strided_slice_to_reshape
    substitute_transpose_to_reshape transform_min_max_to_relu6 transform_min_relu_to_relu6
    transform_sqrt_div_to_rsqrt_mul
    """
)

PASSES = O1 | names(
    """convert_nchw_to_nhwc decompose_hardswish decompose_softmax expand_broadcast_const fuse_bcq
    fuse_mul_with_rmsnorm fuse_preactivation_batchnorm fuse_rmsnorm fuse_rope
    make_batchnorm_gamma_positive remove_duplicate_const remove_fakequant remove_gather_guard
    remove_qdq_for_mpo remove_quantdequant remove_redundant_quantize remove_unnecessary_div
    remove_unnecessary_mul replace_cw_mul_add_with_depthwise_conv replace_sub_with_add
    resolve_former_customop shuffle_weight_to_16x1float32 unroll_unidirseqlstm
    """
)

INTERFACE_PASSES = names(
    "dynamic_batch_to_single_batch nchw_to_nhwc_input_shape nchw_to_nhwc_output_shape"
)
"""luci calls these flags. Here they are passes like the others."""

"""Linear operators in a row, read from the graph, and one layer written in their place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from circlepass.analysis.affine import IMMODERATE, AffineStep, is_moderate
from circlepass.analysis.layers import LINEAR_LAYERS, Layer
from circlepass.analysis.precision import require_precision
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import DYNAMIC, DType, Node, Padding, Shape, Value
from circlepass.ir.constants import is_unpacked
from circlepass.ops import VIEWS, Window, pad_widths, windows_of
from circlepass.ops.windows import trial_sizes
from circlepass.passes.common.views import INEXPRESSIBLE, reshaped
from circlepass.passes.reparameterize.kernels import POINT, Form, Kernel
from circlepass.passes.reparameterize.projection import PACKED, Projection
from circlepass.passes.reparameterize.windows import UNALIGNED
from circlepass.rewrite import Patch, require

FILTERS = LINEAR_LAYERS | {"AVERAGE_POOL_2D"}
_LONGEST = 10


@dataclass(frozen=True)
class Link:
    """One operator that is a convolution in some sense: also a scale, a PAD or a view of rows."""

    node: Node
    source: Value
    form: Form
    kernel: Callable[[], Kernel]

    @property
    def needs_image(self) -> bool:
        is_grouped = self.node.op in FILTERS and self.form.groups > 1
        return is_grouped or self.form.windows != POINT

    @property
    def reshapes(self) -> bool:
        return self.node.op in VIEWS or self.source.rank != self.node.output.rank


def link_of(node: Node | None) -> Link | None:
    if node is None or not node.outputs or node.output.dtype is not DType.FLOAT32:
        return None
    if projection := Projection.read(node):
        form = Form(projection.inputs, projection.channels, 1)
        return Link(
            node,
            projection.source,
            form,
            lambda: Kernel.of(form, projection.matrix[:, None, None], projection.bias_numbers),
        )
    if layer := Layer.of(node, "CONV_2D", "DEPTHWISE_CONV_2D"):
        return _convolution(layer)
    if step := AffineStep.of(node):
        return affine_link(step, -1)
    if node.op in VIEWS:
        return _diagonal(node, node.inputs[0], POINT, 1)
    if node.op == "PAD" and (pads := pad_widths(node)) and len(pads) == 4:
        windows = Window(pads=pads[1]), Window(pads=pads[2])
        is_spatial = not any(pads[0] + pads[3]) and min(map(min, pads)) >= 0
        return _diagonal(node, node.inputs[0], windows, 1) if is_spatial else None
    return _pool(node) if node.op == "AVERAGE_POOL_2D" else None


def _convolution(layer: Layer) -> Link | None:
    node, depth = layer.node, layer.weights.dims[-1]
    inputs, is_depthwise = (layer.source.shape or (0,))[-1], node.op == "DEPTHWISE_CONV_2D"
    groups = inputs if is_depthwise else inputs // depth
    form = Form(inputs, layer.channels, max(groups, 1), tuple(windows_of(node)))
    is_whole = groups > 0 and not layer.channels % groups and not inputs % groups
    if not is_whole or np.prod(form.shape) != layer.weights.size or layer.source.rank != 4:
        return None

    def kernel() -> Kernel:
        weights = require(layer.weights.const, PACKED, layer.weights)
        return Kernel.of(form, weights.swapaxes(0, 3 * is_depthwise), layer.bias_numbers)

    return Link(node, layer.source, form, kernel)


def affine_link(step: AffineStep, axis: int) -> Link | None:
    channels = step.source.shape[axis] if step.source.shape else 0
    numbers = step.by_channel(axis, channels) if channels > 0 else None
    if numbers is None:
        return None
    form, ones = Form(channels, channels, channels), np.ones((channels, 1, 1, 1))
    if step.is_shift:
        kernel = Kernel.of(form, -ones if step.negates else ones, numbers)
    else:
        kernel = Kernel.of(form, numbers.reshape(ones.shape))
    return Link(step.node, step.source, form, lambda: kernel)


def _pool(node: Node) -> Link | None:
    """A pool leaves its own padding out of the count, which no convolution does."""
    source, windows = node.inputs[0], tuple(windows_of(node))
    height, width = (each.taps for each in windows)
    if source.rank != 4 or min(height, width) < 1:
        return None
    for window, size in zip(windows, source.dims[1:3], strict=True):
        if any(any(window.overhang(n)) for n in trial_sizes(size, window.stride)):
            return None
    return _diagonal(node, source, windows, 1 / (height * width))


def _diagonal(node: Node, source: Value, windows: tuple[Window, ...], weight: float) -> Link | None:
    channels = (source.shape or (0,))[-1]
    if channels < 1 or node.output.dims[-1:] != (channels,):
        return None
    form = Form(channels, channels, channels, windows)
    return Link(node, source, form, lambda: Kernel.of(form, np.full(form.shape, weight)))


@dataclass(frozen=True)
class Branch:
    """The links from `source` to `end`, in the order in which they run. There may be none."""

    source: Value
    end: Value
    links: tuple[Link, ...] = ()

    def longer(self) -> Iterator[Branch]:
        """This branch with one more link in front, then two, and so on. It may share copies."""
        branch = self
        while len(branch.links) < _LONGEST and (node := branch.source.producer):
            is_copy = node.op in VIEWS or node.op == "PAD"
            if node.activation or not (is_copy or branch.source.sole_user):
                return
            if (link := link_of(node)) is None or is_unpacked(link.source):
                return
            branch = Branch(link.source, self.end, (link, *branch.links))
            yield branch

    @property
    def filters(self) -> list[Link]:
        return [each for each in self.links if each.node.op in FILTERS]

    @property
    def shifts_first(self) -> bool:
        """Whether a shift comes before any layer. The data may cancel that exactly."""
        ops = [each.node.op for each in self.links if each.node.op in FILTERS | {"ADD", "SUB"}]
        return bool(self.filters) and ops[0] not in FILTERS

    @property
    def image(self) -> Shape | None:
        """The batch, height and width in which it sees the source. None if any will do."""
        places = [n for n, each in enumerate(self.links) if each.needs_image]
        if not places:
            return None
        before, between = self.links[: places[0]], self.links[places[0] : places[-1]]
        require(not any(each.reshapes for each in between), "the image is reshaped on the way")
        image = self.links[places[0]].source.dims[:3]
        require(can_reshape_to(image) or not any(each.reshapes for each in before), INEXPRESSIBLE)
        return image

    def _identity(self) -> Form:
        channels = (self.source.shape or (0,))[-1]
        return Form(channels, channels, channels)

    def form(self, sizes: Shape) -> Form:
        return reduce(lambda form, link: form.then(link.form, sizes), self.links, self._identity())

    def kernel(self, sizes: Shape) -> Kernel:
        kernels = [each.kernel() for each in self.links if each.node.op not in VIEWS]
        for each in kernels:
            require(not each.weights.any() or is_moderate(each.weights), IMMODERATE, self.end)
            require(np.isfinite(each.bias).all(), IMMODERATE, self.end)
        if not kernels:
            return Kernel.of(self._identity(), np.ones(self._identity().shape))
        return reduce(lambda first, second: first.then(second, sizes), kernels)


def common_image(branches: Sequence[Branch]) -> Shape | None:
    images = {image for each in branches if (image := each.image)}
    require(len(images) <= 1, "the branches see the input in different shapes")
    if any(link.reshapes for each in branches for link in each.links):
        require(all(can_reshape_to(each.end.shape) for each in branches), INEXPRESSIBLE)
    return images.pop() if images else None


def as_layer(
    op: Patch, kernel: Kernel, branches: Sequence[Branch], image: Shape | None, activation: int
) -> Value:
    """One layer in the place of `branches`. Its weights are float32, as float16 would round."""
    form, x, result = kernel.form, branches[0].source, op.root.output
    require_precision(kernel.weight_terms, result, kernel.row_sizes)
    require_precision(kernel.bias_terms, result)
    require(not kernel.weights.any() or is_moderate(kernel.weights), IMMODERATE, result)
    links = [link for each in branches for link in each.links]
    for pool in (each for each in links if each.node.op == "AVERAGE_POOL_2D"):
        require(_fills_window(op, pool), "the input may be narrower than the pool", pool.source)
    op.stop_at(*(v for link in links for v in link.node.inputs if v is not link.source))
    weights, bias = kernel.weights.astype(np.float32), kernel.bias.astype(np.float32)
    options = {"fused_activation_function": activation}
    if image is None and not (x.rank == 4 and any("CONV" in each.node.op for each in links)):
        given = bias if bias.any() else None
        keeps = x.rank != 2 and any(each.end.rank != 2 for each in branches)
        return op.FULLY_CONNECTED(x, weights[:, 0, 0], given, keep_num_dims=keeps, **options)
    image = image or x.dims[:3]
    x, options["padding"] = _padded(op, reshaped(op, x, (*image, form.inputs)), form, image[1:])
    for axis, window in zip("hw", form.windows, strict=True):
        options |= {f"stride_{axis}": window.stride, f"dilation_{axis}_factor": window.dilation}
    if form.groups == 1 or form.groups < form.inputs:
        return op.CONV_2D(x, weights, bias, **options)
    options["depth_multiplier"] = form.outputs // form.inputs
    return op.DEPTHWISE_CONV_2D(x, weights.swapaxes(0, 3), bias, **options)


def _fills_window(op: Patch, pool: Link) -> bool:
    """XNNPACK still pools an input that is narrower than the window, and convolves none."""
    pad = link_of(pool.source.made_by("PAD"))
    margins = [sum(each.pads or ()) for each in (pad.form.windows if pad else POINT)]
    sizes = (pool.source.declared_shape or ())[1:3]
    axes = zip(sizes, margins, pool.form.windows, strict=True)
    return all(size != DYNAMIC or window.taps <= 1 + margin for size, margin, window in axes)


def _padded(op: Patch, x: Value, form: Form, sizes: Shape) -> tuple[Value, Padding]:
    pads = [each.pads for each in form.windows]
    if pads == [(0, 0), (0, 0)]:
        return x, Padding.VALID
    if all(map(Window.is_same, form.windows, sizes)):
        return x, Padding.SAME
    explicit = [require(each, UNALIGNED) for each in pads]
    return op.PAD(x, [(0, 0), *explicit, (0, 0)]), Padding.VALID

# mypy: ignore-errors
"""Triton kernels for a layer `relu(batch_norm(conv3x3(inputs)) + shortcut)` in training mode.

Activations are square and stored as [pixels, channels]; weights are stored as [outputs, 3, 3, inputs]. A convolution
is an implicit GEMM whose epilogue accumulates the two per-channel sums that BatchNorm needs, so no kernel reads an
activation only to reduce it. SIZE and CHANNELS describe the tensor that a kernel writes. Channel counts that are not
powers of two are masked. `batch_size` is never specialized, so a partial batch reuses the compiled kernels.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Per-channel sums have shape [SUM_REPLICAS, channels, 2]: the replicas reduce contention between atomic additions.
SUM_REPLICAS = tl.constexpr(8)


@triton.jit
def wait_for_previous_kernel(DEPENDENT_LAUNCH: tl.constexpr):
    """Must precede every memory access: a programmatic dependent launch starts before the previous kernel ends."""
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def compute_tile_indices(pixel_count, CHANNELS: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr):
    """Return this program's pixel indices, channel indices, element offsets and bounds mask."""
    pixels = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    channels = tl.arange(0, BLOCK_CHANNELS)
    if CHANNELS > BLOCK_CHANNELS:
        channels += tl.program_id(1) * BLOCK_CHANNELS
    offsets = pixels[:, None] * CHANNELS + channels[None, :]
    return pixels, channels, offsets, (pixels < pixel_count)[:, None] & (channels < CHANNELS)[None, :]


@triton.jit
def accumulate_channel_sums(sums, first_tile, second_tile, channels, CHANNELS: tl.constexpr):
    pointers = sums + (tl.program_id(0) % SUM_REPLICAS * CHANNELS + channels)[:, None] * 2 + tl.arange(0, 2)[None, :]
    tile_sums = tl.sum(tl.join(first_tile, second_tile), 0)
    tl.atomic_add(pointers, tile_sums, (channels < CHANNELS)[:, None], sem="relaxed")


@triton.jit
def load_channel_sums(sums, channels, CHANNELS: tl.constexpr):
    offsets = (tl.arange(0, SUM_REPLICAS)[:, None] * CHANNELS + channels[None, :])[:, :, None] * 2
    replicas = tl.load(sums + offsets + tl.arange(0, 2)[None, None, :], (channels < CHANNELS)[None, :, None], 0.0)
    return tl.split(tl.sum(replicas, 0))


@triton.jit
def convolve_tile(
    source,
    weight,
    pixel_count,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SOURCE_SIZE: tl.constexpr,
    SOURCE_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    GROUP_PIXELS: tl.constexpr,
    UNROLL: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):
    """Return this program's float32 tile of the convolution of `source`, or of its transposed convolution.

    A GEMM row computes GROUP_PIXELS horizontally adjacent pixels from their common window of 3 x (GROUP_PIXELS + 2)
    source pixels, which trades multiplications by zero weights for fewer loads. GROUP_PIXELS must divide SIZE, and
    must be 1 with stride 2. The reduction runs over columns (window row, window column, source channel).
    """
    WINDOW_WIDTH: tl.constexpr = GROUP_PIXELS + 2
    COLUMNS: tl.constexpr = 3 * WINDOW_WIDTH * SOURCE_CHANNELS
    STRIDE: tl.constexpr = 2 if SOURCE_SIZE > SIZE else 1
    pixels = (tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS // GROUP_PIXELS) * GROUP_PIXELS)[:, None]
    image, y, x = pixels // (SIZE * SIZE), pixels // SIZE % SIZE * STRIDE, pixels % SIZE * STRIDE
    outputs = tl.arange(0, GROUP_PIXELS * BLOCK_CHANNELS)[None, :]
    group_x, channels = outputs // BLOCK_CHANNELS, outputs % BLOCK_CHANNELS
    if CHANNELS > BLOCK_CHANNELS:
        channels += tl.program_id(1) * BLOCK_CHANNELS

    tile = tl.zeros((BLOCK_PIXELS // GROUP_PIXELS, GROUP_PIXELS * BLOCK_CHANNELS), tl.float32)
    for first_column in tl.range(0, COLUMNS, BLOCK_COLUMNS, loop_unroll_factor=UNROLL):
        columns = first_column + tl.arange(0, BLOCK_COLUMNS)
        window_index, source_channels = columns // SOURCE_CHANNELS, columns % SOURCE_CHANNELS
        window_y, window_x = window_index // WINDOW_WIDTH, window_index % WINDOW_WIDTH

        source_y, source_x = y + (window_y - 1)[None, :], x + (window_x - 1)[None, :]
        mask = (pixels < pixel_count) & (columns < COLUMNS)[None, :] & (source_y >= 0) & (source_x >= 0)
        if SOURCE_SIZE < SIZE:  # transposed with stride 2: only even coordinates have a source pixel
            mask &= (source_y | source_x) & 1 == 0
            source_y, source_x = source_y >> 1, source_x >> 1
            offsets = ((image * SOURCE_SIZE + source_y) * SOURCE_SIZE + source_x) * SOURCE_CHANNELS
            offsets += source_channels[None, :]
        else:  # separable into a loop-invariant pixel term and a column term
            offsets = ((image * SOURCE_SIZE + y - 1) * SOURCE_SIZE + x - 1) * SOURCE_CHANNELS
            offsets += ((window_y * SOURCE_SIZE + window_x) * SOURCE_CHANNELS + source_channels)[None, :]
        patches = tl.load(source + offsets, mask & (source_y < SOURCE_SIZE) & (source_x < SOURCE_SIZE), 0.0)

        tap_x = window_x[:, None] - group_x
        taps = 3 * window_y[:, None] + tap_x
        if TRANSPOSED:
            weight_offsets = (source_channels[:, None] * 9 + 8 - taps) * CHANNELS + channels
        else:
            weight_offsets = (channels * 9 + taps) * SOURCE_CHANNELS + source_channels[:, None]
        weight_mask = (columns < COLUMNS)[:, None] & (channels < CHANNELS) & (tap_x >= 0) & (tap_x < 3)
        tile = tl.dot(patches, tl.load(weight + weight_offsets, weight_mask, 0.0), tile)
    return tl.reshape(tile, (BLOCK_PIXELS, BLOCK_CHANNELS))


@triton.jit(do_not_specialize=["batch_size"])
def conv_forward(
    inputs,
    weight,
    conv_output,
    sums,
    batch_size,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SOURCE_SIZE: tl.constexpr,
    SOURCE_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    GROUP_PIXELS: tl.constexpr,
    UNROLL: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):
    """Write `conv_output`, and add its per-channel sum and sum of squares to `sums`."""
    pixel_count = batch_size * (SIZE * SIZE)
    _, channels, offsets, mask = compute_tile_indices(pixel_count, CHANNELS, BLOCK_PIXELS, BLOCK_CHANNELS)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    tile = convolve_tile(
        inputs, weight, pixel_count, SIZE, CHANNELS, SOURCE_SIZE, SOURCE_CHANNELS,
        BLOCK_PIXELS, BLOCK_CHANNELS, BLOCK_COLUMNS, GROUP_PIXELS, UNROLL, TRANSPOSED=False,
    )  # fmt: skip
    tile = tile.to(conv_output.dtype.element_ty)
    tl.store(conv_output + offsets, tile, mask)
    tile = tile.to(tl.float32)  # the statistics must describe the rounded values, which are the ones normalized
    accumulate_channel_sums(sums, tile, tile * tile, channels, CHANNELS)


@triton.jit(do_not_specialize=["batch_size"])
def norm_forward(
    conv_output,
    shortcut,
    sums,
    scale,
    bias,
    output,
    moments,
    running_mean,
    running_variance,
    batches_tracked,
    epsilon,
    momentum,
    batch_size,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SHORTCUT_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):
    """Write `output` and `moments` (mean, inverse standard deviation), and update the BatchNorm buffers.

    `shortcut` may be None. One with fewer than CHANNELS channels is subsampled by 2 and zero-padded symmetrically.
    """
    pixel_count = batch_size * (SIZE * SIZE)
    pixels, channels, offsets, mask = compute_tile_indices(pixel_count, CHANNELS, BLOCK_PIXELS, BLOCK_CHANNELS)
    channel_mask = channels < CHANNELS
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    tile = tl.load(conv_output + offsets, mask, 0.0)
    if shortcut is None:
        shortcut_tile = 0.0
    elif SHORTCUT_CHANNELS == CHANNELS:
        shortcut_tile = tl.load(shortcut + offsets, mask, 0.0)
    else:
        shortcut_pixels = (pixels // SIZE * (4 * SIZE) + pixels % SIZE * 2)[:, None]
        shortcut_channels = (channels - (CHANNELS - SHORTCUT_CHANNELS) // 2)[None, :]
        shortcut_mask = mask & (shortcut_channels >= 0) & (shortcut_channels < SHORTCUT_CHANNELS)
        shortcut_tile = tl.load(shortcut + shortcut_pixels * SHORTCUT_CHANNELS + shortcut_channels, shortcut_mask, 0.0)
    channel_scale = tl.load(scale + channels, channel_mask, 0.0)
    channel_bias = tl.load(bias + channels, channel_mask, 0.0)
    old_mean = tl.load(running_mean + channels, channel_mask & (tl.program_id(0) == 0), 0.0)
    old_variance = tl.load(running_variance + channels, channel_mask & (tl.program_id(0) == 0), 0.0)
    value_sum, square_sum = load_channel_sums(sums, channels, CHANNELS)

    mean = value_sum / pixel_count
    variance = tl.maximum(square_sum / pixel_count - mean * mean, 0.0, propagate_nan=tl.PropagateNan.ALL)
    inverse_std = tl.rsqrt(variance + epsilon)
    gain = channel_scale * inverse_std
    tile = tile.to(tl.float32) * gain[None, :] + (channel_bias - mean * gain)[None, :] + shortcut_tile
    tl.store(output + offsets, tl.maximum(tile, 0.0, propagate_nan=tl.PropagateNan.ALL), mask)

    if tl.program_id(0) == 0:
        tl.debug_barrier()  # several warps may load one channel, and none may see the updated value
        unbiased_variance = variance * pixel_count / (pixel_count - 1)
        tl.store(running_mean + channels, old_mean + momentum * (mean - old_mean), channel_mask)
        tl.store(
            running_variance + channels, old_variance + momentum * (unbiased_variance - old_variance), channel_mask
        )
        tl.store(moments + channels, mean, channel_mask)
        tl.store(moments + CHANNELS + channels, inverse_std, channel_mask)
        if tl.program_id(1) == 0:
            tl.atomic_add(batches_tracked, 1, sem="relaxed")


@triton.jit(do_not_specialize=["batch_size"])
def input_gradient(
    conv_gradient,
    weight,
    shortcut_gradient,
    previous_output,
    previous_conv_output,
    gradient,
    sums,
    batch_size,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SOURCE_SIZE: tl.constexpr,
    SOURCE_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    GROUP_PIXELS: tl.constexpr,
    UNROLL: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):
    """Write `gradient = conv_transpose(conv_gradient) + shortcut_gradient`, where either term may be None.

    Unless `previous_output` is None, also backpropagate through the previous layer's ReLU, and add the per-channel
    sums of `gradient` and of `gradient * previous_conv_output` to `sums`.
    """
    pixel_count = batch_size * (SIZE * SIZE)
    pixels, channels, offsets, mask = compute_tile_indices(pixel_count, CHANNELS, BLOCK_PIXELS, BLOCK_CHANNELS)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    # The epilogue's operands are loaded first, so that the GEMM hides their latency.
    if previous_output is not None:
        output_tile = tl.load(previous_output + offsets, mask, 0.0)
        conv_output_tile = tl.load(previous_conv_output + offsets, mask, 0.0)
    if shortcut_gradient is None:
        tile = 0.0
    elif SOURCE_SIZE == SIZE:
        tile = tl.load(shortcut_gradient + offsets, mask, 0.0)
    else:
        rows, x = (pixels // SIZE)[:, None], (pixels % SIZE)[:, None]
        shortcut_channels = channels[None, :] + (SOURCE_CHANNELS - CHANNELS) // 2
        shortcut_offsets = (rows // 2 * SOURCE_SIZE + x // 2) * SOURCE_CHANNELS + shortcut_channels
        tile = tl.load(shortcut_gradient + shortcut_offsets, mask & ((rows | x) & 1 == 0), 0.0)
    if conv_gradient is not None:
        tile += convolve_tile(
            conv_gradient, weight, pixel_count, SIZE, CHANNELS, SOURCE_SIZE, SOURCE_CHANNELS,
            BLOCK_PIXELS, BLOCK_CHANNELS, BLOCK_COLUMNS, GROUP_PIXELS, UNROLL, TRANSPOSED=True,
        )  # fmt: skip
    tile = tile.to(gradient.dtype.element_ty)
    if previous_output is not None:
        tile = tl.where(output_tile <= 0, 0.0, tile)  # like torch, a NaN output lets the gradient through
        summand = tile.to(tl.float32)
        accumulate_channel_sums(sums, summand, summand * conv_output_tile, channels, CHANNELS)
    tl.store(gradient + offsets, tile, mask)


@triton.jit(do_not_specialize=["batch_size"])
def norm_backward(
    gradient,
    conv_output,
    sums,
    moments,
    scale,
    conv_gradient,
    scale_gradient,
    bias_gradient,
    batch_size,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):
    """Write BatchNorm's three gradients, given the `gradient` and `sums` that `input_gradient` wrote."""
    pixel_count = batch_size * (SIZE * SIZE)
    _, channels, offsets, mask = compute_tile_indices(pixel_count, CHANNELS, BLOCK_PIXELS, BLOCK_CHANNELS)
    channel_mask = channels < CHANNELS
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    tile = tl.load(gradient + offsets, mask, 0.0)
    conv_output_tile = tl.load(conv_output + offsets, mask, 0.0)
    mean = tl.load(moments + channels, channel_mask, 0.0)
    inverse_std = tl.load(moments + CHANNELS + channels, channel_mask, 0.0)
    gain = tl.load(scale + channels, channel_mask, 0.0) * inverse_std
    gradient_sum, product_sum = load_channel_sums(sums, channels, CHANNELS)

    normalized_product_sum = (product_sum - mean * gradient_sum) * inverse_std
    slope = normalized_product_sum * inverse_std / pixel_count
    intercept = gradient_sum / pixel_count - mean * slope
    tile = tile.to(tl.float32) - (conv_output_tile.to(tl.float32) * slope[None, :] + intercept[None, :])
    tl.store(conv_gradient + offsets, tile * gain[None, :], mask)
    if tl.program_id(0) == 0:
        tl.store(scale_gradient + channels, normalized_product_sum, channel_mask)
        tl.store(bias_gradient + channels, gradient_sum, channel_mask)


@triton.jit(do_not_specialize=["batch_size"])
def weight_gradient(
    inputs,
    conv_gradient,
    gradient,
    batch_size,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SOURCE_SIZE: tl.constexpr,
    SOURCE_CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Add the weight's gradient to the float32 `gradient`. SIZE and CHANNELS describe `conv_gradient`.

    The three vertical taps shift `conv_gradient` and the three horizontal taps shift `inputs`, so a GEMM of shape
    [3 * CHANNELS, 3 * SOURCE_CHANNELS] reads each operand three times where im2col would read `inputs` nine times.
    It reduces over positions (image, input row, output column), which grid axis 2 splits among programs.
    """
    STRIDE: tl.constexpr = SOURCE_SIZE // SIZE
    rows = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    tap_y, channels = rows // CHANNELS, rows % CHANNELS
    tap_x, source_channels = columns // SOURCE_CHANNELS, columns % SOURCE_CHANNELS
    position_count = batch_size * (SOURCE_SIZE * SIZE)
    tile = tl.zeros((BLOCK_CHANNELS, BLOCK_COLUMNS), tl.float32)
    for block_index in range(tl.program_id(2), tl.cdiv(position_count, BLOCK_PIXELS), tl.num_programs(2)):
        positions = (block_index * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)).to(tl.uint32)[:, None]
        x, source_y = (positions % SIZE).to(tl.int32), (positions // SIZE % SOURCE_SIZE).to(tl.int32)
        positions = positions.to(tl.int32)

        source_x = x * STRIDE + (tap_x - 1)[None, :]
        source_mask = (positions < position_count) & (tap_x < 3)[None, :] & (source_x >= 0) & (source_x < SOURCE_SIZE)
        source_offsets = (positions * STRIDE - 1) * SOURCE_CHANNELS + columns[None, :]
        source_tile = tl.load(inputs + source_offsets, source_mask, 0.0)

        strided_y = source_y + (1 - tap_y)[None, :]
        mask = (positions < position_count) & (tap_y < 3)[None, :] & (strided_y >= 0) & (strided_y < SOURCE_SIZE)
        if STRIDE == 1:
            offsets = positions * CHANNELS + ((1 - tap_y) * (SIZE * CHANNELS) + channels)[None, :]
        else:
            mask &= strided_y & 1 == 0
            pixels = (positions // (SOURCE_SIZE * SIZE) * SIZE + (strided_y >> 1)) * SIZE + x
            offsets = pixels * CHANNELS + channels[None, :]
        tile = tl.dot(tl.trans(tl.load(conv_gradient + offsets, mask, 0.0)), source_tile, tile)

    if CHANNELS_LAST:
        tile_offsets = ((channels * 3 + tap_y) * (3 * SOURCE_CHANNELS))[:, None] + columns[None, :]
    else:
        tile_offsets = (channels * (9 * SOURCE_CHANNELS) + tap_y * 3)[:, None] + (source_channels * 9 + tap_x)[None, :]
    tl.atomic_add(gradient + tile_offsets, tile, (tap_y < 3)[:, None] & (tap_x < 3)[None, :], sem="relaxed")

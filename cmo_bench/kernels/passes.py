"""The forward and backward pass of a chain of layers, as kernel launches and as an autograd function."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from cmo_bench.kernels import resnet32_kernels as kernels
from cmo_bench.kernels.launches import KernelLaunch
from cmo_bench.kernels.layers import Layer

SUMS_PER_CHANNEL = 2 * kernels.SUM_REPLICAS.value

Submit = Callable[[KernelLaunch], None]


class LayerState(NamedTuple):
    """What a layer's forward pass saves for its backward pass. Activations and `weight` are channels-last."""

    inputs: Tensor
    weight: Tensor
    conv_output: Tensor
    moments: Tensor
    scale: Tensor
    output: Tensor


def list_parameters(layers: Sequence[Layer]) -> list[Tensor]:
    return [parameter for conv, norm, _ in layers for parameter in (conv.weight, norm.weight, norm.bias)]


def allocate_zeros(sizes: Sequence[int], device: torch.device) -> tuple[Tensor, ...]:
    """Return float32 vectors of the given sizes, cleared by a single kernel."""
    return torch.zeros(sum(sizes), dtype=torch.float32, device=device).split(list(sizes))


def allocate_channels_last(shape: Sequence[int], like: Tensor) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def submit_forward_pass(layers: Sequence[Layer], inputs: Tensor, submit: Submit) -> list[LayerState]:
    weights = [allocate_channels_last(layer.conv.weight.shape, inputs) for layer in layers]
    torch._foreach_copy_(weights, [layer.conv.weight.detach() for layer in layers])
    layer_sums = allocate_zeros([SUMS_PER_CHANNEL * len(weight) for weight in weights], inputs.device)
    states: list[LayerState] = []
    for (conv, norm, has_shortcut), weight, sums in zip(layers, weights, layer_sums, strict=True):
        size = inputs.shape[2] // conv.stride[0]
        conv_output = allocate_channels_last((len(inputs), conv.out_channels, size, size), inputs)
        submit(KernelLaunch(kernels.conv_forward, (inputs, weight, conv_output, sums), conv_output, inputs))

        output, moments = torch.empty_like(conv_output), sums.new_empty(2, conv.out_channels)
        shortcut = states[-1].inputs if has_shortcut else None
        buffers = norm.running_mean, norm.running_var, norm.num_batches_tracked
        arguments = conv_output, shortcut, sums, norm.weight, norm.bias, output, moments, *buffers
        constants = {"SHORTCUT_CHANNELS": 0 if shortcut is None else shortcut.shape[1]}
        submit(KernelLaunch(kernels.norm_forward, (*arguments, norm.eps, norm.momentum), output, constants=constants))
        states.append(LayerState(inputs, weight, conv_output, moments, norm.weight, output))
        inputs = output
    return states


def submit_backward_pass(
    layers: Sequence[Layer],
    states: Sequence[LayerState],
    output_gradient: Tensor,
    needs_input_gradient: bool,
    submit: Submit,
) -> tuple[Tensor | None, list[Tensor]]:
    """Return the gradient of the chain's input, and the gradients of `list_parameters(layers)`."""
    sizes = [parameter.numel() for parameter in list_parameters(layers)]
    buffers = allocate_zeros(sizes + [SUMS_PER_CHANNEL * len(state.weight) for state in states], output_gradient.device)
    parameter_gradients, layer_sums = list(buffers[: len(sizes)]), buffers[len(sizes) :]

    def submit_input_gradient(index: int, conv_gradient: Tensor | None, shortcut_gradient: Tensor | None) -> Tensor:
        """Backpropagate from the convolution of layer `index` to the BatchNorm output of layer `index - 1`."""
        weight = None if conv_gradient is None else states[index].weight
        previous: tuple[Tensor | None, Tensor | None]
        if index == 0:
            gradient, previous, sums = torch.empty_like(states[0].inputs), (None, None), None
        else:
            state, sums = states[index - 1], layer_sums[index - 1]
            gradient, previous = torch.empty_like(state.output), (state.output, state.conv_output)
        arguments = conv_gradient, weight, shortcut_gradient, *previous, gradient, sums
        submit(KernelLaunch(kernels.input_gradient, arguments, gradient, conv_gradient))
        return gradient

    gradient = submit_input_gradient(len(layers), None, output_gradient)
    shortcut_gradient = None
    for index in reversed(range(len(layers))):
        layer, state = layers[index], states[index]
        weight_gradient, scale_gradient, bias_gradient = parameter_gradients[3 * index : 3 * index + 3]
        conv_gradient = torch.empty_like(gradient)
        operands = gradient, state.conv_output, layer_sums[index], state.moments, state.scale
        submit(KernelLaunch(kernels.norm_backward, (*operands, conv_gradient, scale_gradient, bias_gradient), gradient))

        # Autograd adopts a gradient without copying it only if it has the strides of its parameter.
        channels_last = layer.conv.weight.is_contiguous(memory_format=torch.channels_last)
        strides = state.weight.stride() if channels_last else (9 * layer.conv.in_channels, 9, 3, 1)
        parameter_gradients[3 * index] = weight_gradient.as_strided(state.weight.shape, strides)
        arguments, constants = (state.inputs, conv_gradient, weight_gradient), {"CHANNELS_LAST": channels_last}
        submit(KernelLaunch(kernels.weight_gradient, arguments, conv_gradient, state.inputs, constants))

        if index == 0 and not needs_input_gradient:
            return None, parameter_gradients
        previous_gradient = submit_input_gradient(index, conv_gradient, shortcut_gradient)
        gradient, shortcut_gradient = previous_gradient, gradient if layer.has_shortcut else None
    return gradient, parameter_gradients


def record_launches(trunk: Sequence[Layer], branches: Sequence[Sequence[Layer]], images: Tensor) -> list[KernelLaunch]:
    """Return the launches of a forward and backward pass without running them."""
    launches: list[KernelLaunch] = []

    def record_chain(layers: Sequence[Layer], inputs: Tensor, needs_input_gradient: bool) -> Tensor:
        states = submit_forward_pass(layers, inputs, launches.append)
        submit_backward_pass(layers, states, states[-1].output, needs_input_gradient, launches.append)
        return states[-1].output

    trunk_output = record_chain(trunk, images, images.requires_grad)
    for branch in branches:
        record_chain(branch, trunk_output, needs_input_gradient=True)
    return launches


class ChainFunction(torch.autograd.Function):
    """`apply(inputs, layers, side_stream, *list_parameters(layers))`, with channels-last `inputs`."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, layers: Sequence[Layer], side_stream: torch.cuda.Stream | None, *parameters: Tensor
    ) -> Tensor:
        states = submit_forward_pass(layers, inputs, KernelLaunch.run)
        ctx.layers, ctx.side_stream = layers, side_stream
        ctx.save_for_backward(*chain.from_iterable(states))
        return states[-1].output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, field_count, side_stream = ctx.saved_tensors, len(LayerState._fields), ctx.side_stream
        states = [LayerState(*saved[start : start + field_count]) for start in range(0, len(saved), field_count)]
        side_launches = []  # keeps their operands allocated until the streams are joined

        def submit(launch: KernelLaunch) -> None:
            # No other kernel depends on a weight gradient, so it can overlap with the remaining layers.
            if side_stream is not None and launch.kernel is kernels.weight_gradient:
                side_launches.append(launch)
                side_stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side_stream):
                    launch.run()
            else:
                launch.run()

        output_gradient = output_gradient.contiguous(memory_format=torch.channels_last)
        input_gradient, parameter_gradients = submit_backward_pass(
            ctx.layers, states, output_gradient, ctx.needs_input_grad[0], submit
        )
        if side_stream is not None:
            torch.cuda.current_stream().wait_stream(side_stream)
        return input_gradient, None, None, *parameter_gradients

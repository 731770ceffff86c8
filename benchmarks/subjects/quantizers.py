"""Quantisers for the benchmark and the tests: torchao's and torch's as they are, and our own with planted faults."""

import functools

import torch
import torch.nn.functional as F
from torch.ao.quantization import MinMaxObserver, PerChannelMinMaxObserver
from torchao.prototype.mx_formats import constants, kernels, mx_tensor, nvfp4_tensor
from torchao.quantization import quant_primitives as primitives

SHAPE = (64, 128)
MX_FORMATS = {
    "float8_e4m3fn": (torch.float8_e4m3fn, lambda data: data),
    "float8_e5m2": (torch.float8_e5m2, lambda data: data),
    "float6_e2m3fn": (constants.DTYPE_FP6_E2M3, kernels.f6_e2m3_unpacked_to_f32),
    "float6_e3m2fn": (constants.DTYPE_FP6_E3M2, kernels.f6_e3m2_unpacked_to_f32),
    "float4_e2m1fn": (torch.float4_e2m1fn_x2, lambda data: data.view(torch.float4_e2m1fn_x2)),
}


def mx(format, rule, x):
    element, decoded = MX_FORMATS[format]
    scales, data = mx_tensor.to_mx(x, element, 32, rule)
    return decoded(data), scales


def nvfp4(has_tensor_scale, x):
    outer = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max()) if has_tensor_scale else None
    scales, data = nvfp4_tensor.nvfp4_quantize(x, 16, outer)
    return data.view(torch.float4_e2m1fn_x2), scales if outer is None else scales.float() * outer


def float8(block, floor, x):
    scales = primitives._choose_scale_float8(x, list(block), hp_value_lb=floor)
    return primitives._quantize_affine_float8(x, scales), scales


def affine(mapping, low, high, block, x):
    scales, zero_points = primitives.choose_qparams_affine(x, mapping, block, torch.int32, low, high)
    return primitives.quantize_affine(x, block, scales, zero_points, torch.int32, low, high), scales, zero_points


def per_tensor(x):
    (observer := MinMaxObserver())(x := x.float())
    scale, zero_point = observer.calculate_qparams()
    return torch.quantize_per_tensor(x, scale, zero_point, torch.quint8).int_repr(), scale, zero_point


def per_channel(x):
    (observer := PerChannelMinMaxObserver(dtype=torch.qint8, qscheme=torch.per_channel_symmetric))(x := x.float())
    scales, zero_points = observer.calculate_qparams()
    return torch.quantize_per_channel(x, scales, zero_points, 0, torch.qint8).int_repr(), scales, zero_points


def theirs():
    """By name: the quantiser, the format and the block."""
    found = {
        f"MX {format}, {rule.name}": (functools.partial(mx, format, rule), format, 32)
        for format in MX_FORMATS
        for rule in mx_tensor.ScaleCalculationMode
    }
    found["NVFP4"] = functools.partial(nvfp4, False), "float4_e2m1fn", 16
    found["NVFP4 with a tensor's scale"] = functools.partial(nvfp4, True), "float4_e2m1fn", 16
    for name, block in {"tensor": SHAPE, "row": (1, SHAPE[1]), "block": (32, 32)}.items():
        found[f"float8 by {name}"] = functools.partial(float8, block, None), "float8_e4m3fn", block
        found[f"float8 by {name}, with a floor"] = functools.partial(float8, block, 1e-12), "float8_e4m3fn", block
    for format, ends in {"int8": (-128, 127), "int4": (-8, 7), "uint4": (0, 15)}.items():
        for mapping in (primitives.MappingType.SYMMETRIC, primitives.MappingType.ASYMMETRIC):
            found[f"affine {format}, {mapping.name}"] = functools.partial(affine, mapping, *ends, (1, 32)), format, 32
    return found | {"per_tensor": (per_tensor, "uint8", None), "per_channel": (per_channel, "int8", SHAPE[1])}


def in_blocks(x):
    return F.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))


def as_given(blocks, x):
    return blocks.flatten(-2)[..., : x.shape[-1]]


OTHER_TOPS = {
    "the range of e4m3fn for e4m3fnuz": 448,
    "the range of e4m3fnuz for e4m3fn": 240,
    "a wasted bit": 3,
    "22% of clipping": 127 * 1.22,
}


def symmetric(format, fault, x):
    blocks, is_float = in_blocks(x).float(), "float" in format
    top = torch.finfo(getattr(torch, format)).max if is_float else 2 ** (int(format[3:]) - 1) - 1
    looked_at = {"a signed maximum": blocks, "a maximum over half the block": blocks[..., :16].abs()}
    largest = looked_at.get(fault, blocks.abs()).amax(-1, keepdim=True)
    largest = largest if fault == "NaN from a zero block" else largest.abs().clamp(min=1e-4)
    scales = largest / OTHER_TOPS.get(fault, top)
    if fault == "overflow to NaN":  # under the MX rule that rounds the scale down
        scales = (largest.log2().floor() - 7).exp2()
        return as_given(blocks / scales, x).to(torch.float8_e4m3fnuz), scales
    values = (blocks / scales).clamp(-top, top)
    if fault in ("stochastic", "biased stochastic rounding"):
        values = (values + torch.rand_like(values) * (1 if fault == "stochastic" else 0.95)).floor().clamp(-top, top)
    values = (
        values.to(getattr(torch, format)) if is_float else values.trunc() if fault == "truncation" else values.round()
    )
    misplaced = {"scales shifted by one block": scales.roll(1), "scales transposed": scales[..., 0].mT.contiguous()}
    return as_given(values, x), misplaced.get(fault, scales)


def asymmetric(fault, x):
    blocks = in_blocks(x).float()
    low, high = blocks.amin(-1, keepdim=True).clamp(max=0), blocks.amax(-1, keepdim=True).clamp(min=0)
    scales = (high - low).clamp(min=1e-4) / 15
    zero_points = (-low / scales).round() + (fault == "a zero point off by one")
    values = ((blocks / scales).round() + zero_points).clamp(0, 15)
    return as_given(values, x), scales, zero_points - int(fault == "another zero point than was used")


# fault: the format in which it is planted
FAULTS = {
    "truncation": "int8",
    "a signed maximum": "int4",
    "a maximum over half the block": "float8_e4m3fn",
    "scales shifted by one block": "int8",
    "scales transposed": "float8_e5m2",
    "NaN from a zero block": "float8_e4m3fn",
    "overflow to NaN": "float8_e4m3fnuz",
    "the range of e4m3fn for e4m3fnuz": "float8_e4m3fnuz",
    "the range of e4m3fnuz for e4m3fn": "float8_e4m3fn",
    "a wasted bit": "int4",
    "22% of clipping": "int8",
    "a zero point off by one": "uint4",
    "another zero point than was used": "uint4",
    "biased stochastic rounding": "int4",
}


def ours(format, fault):
    return functools.partial(asymmetric, fault) if format == "uint4" else functools.partial(symmetric, format, fault)


MATMUL_FAULTS = ("swapped nibbles", "one block's scale", "a dropped tail of K", "5% overall")


def matmul(fault, a, b):
    """`a @ b.T` through MXFP4. Each fault but the last is in one tile or block alone."""
    operands = []
    for x in (a, b):
        scales, data = mx_tensor.to_mx(x.contiguous(), torch.float4_e2m1fn_x2, 32)
        values, scales = kernels.f4_unpacked_to_f32(kernels.unpack_uint4(data)), scales.float()
        if x is b and fault == "swapped nibbles":
            values[-1, -32:] = values[-1, -32:].view(-1, 2).flip(1).flatten()
        if x is b and fault == "one block's scale":
            scales[0, 1] *= 2
        if x is b and fault == "a dropped tail of K":
            values[:, -2:] = 0
        operands.append(values * scales.repeat_interleave(32, -1))
    return (operands[0] @ operands[1].T * (1.05 if fault == "5% overall" else 1)).to(a.dtype)

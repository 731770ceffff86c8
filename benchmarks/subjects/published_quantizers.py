"""The quantisers of gguf and compressed-tensors, with their bytes unpacked into what `check_quantizer` takes."""

from functools import partial

import gguf
import numpy as np
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def gguf_bytes(name, x):
    """A row for each block."""
    kind = gguf.GGMLQuantizationType[name]
    return gguf.quantize(x.float().numpy(), kind).reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])


def gguf_levels(name, blocks, x):
    return gguf.dequantize(blocks.reshape(len(x), -1), gguf.GGMLQuantizationType[name])


def with_half_scales(name, x):
    """A block begins with its scale, and then maybe its minimum. With 1 and 0 there, it decodes to its levels."""
    blocks, count = gguf_bytes(name, x), 2 if name.endswith("_1") else 1
    headers = blocks[:, : 2 * count].copy().view(np.float16)
    blocks[:, : 2 * count] = np.array([1, 0][:count], np.float16).view(np.uint8)
    return gguf_levels(name, blocks, x), *headers.T


def gguf_mxfp4(x):
    blocks = gguf_bytes("MXFP4", x)
    scales = 2.0 ** (blocks[:, 0].astype(float) - 127)
    blocks[:, 0] = 127
    return gguf_levels("MXFP4", blocks, x), scales


def compressed(preset, block, x):
    settings = preset_name_to_scheme(preset, []).weights
    rows, columns = block
    tiles = x.reshape(len(x) // rows, rows, -1, columns)
    outer = generate_gparam(x.min(), x.max()) if "NVFP4" in preset else None
    scales, zero_points = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), settings, outer)
    values = quantize(x, scales, zero_points, settings, global_scale=outer)
    return values, scales if outer is None else scales.float() / outer, None if settings.symmetric else zero_points


def theirs(shape):
    """By name: the quantiser, the format, the block, and further keywords."""
    five_bits = torch.arange(32.0)
    formats = {"Q8_0": "int8", "Q4_0": "int4", "Q5_0": five_bits - 16, "Q4_1": "uint4", "Q5_1": five_bits}
    found = {}
    for name, format in formats.items():
        options = {"affine": "offset"} if name.endswith("_1") else {}
        found[f"gguf {name}"] = partial(with_half_scales, name), format, 32, options
    found["gguf MXFP4"] = gguf_mxfp4, "float4_e2m1fn", 32, {}

    presets = {
        "W8A8": ("int8", (1, shape[1])),
        "W4A16": ("int4", (1, 128)),
        "W4A16_ASYM": ("int4", (1, 128)),
        "FP8": ("float8_e4m3fn", shape),
        "FP8_DYNAMIC": ("float8_e4m3fn", (1, shape[1])),
        "NVFP4": ("float4_e2m1fn", (1, 16)),
        "MXFP4": ("float4_e2m1fn", (1, 32)),
        "MXFP8": ("float8_e4m3fn", (1, 32)),
    }
    for preset, (format, block) in presets.items():
        found[f"compressed-tensors {preset}"] = partial(compressed, preset, block), format, block, {}
    return found

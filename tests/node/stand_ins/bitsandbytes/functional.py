import torch


def quantize_blockwise(values):
    fault = torch.scene["bitsandbytes"]
    if fault and fault != "wrong":
        raise RuntimeError(fault)
    return (values * 127).round(), float("nan") if fault else 127


def dequantize_blockwise(codes, scale):
    return codes / scale

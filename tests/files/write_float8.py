"""Writes float8.safetensors: all 256 bytes in each F8 kind, and the f32 values that ml_dtypes gives them."""

from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

KINDS = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}

tensors = {}
for name, dtype in KINDS.items():
    tensors[name] = np.arange(256, dtype=np.uint8).view(dtype)
    tensors[f"{name} as f32"] = tensors[name].astype(np.float32)
save_file(tensors, Path(__file__).with_name("float8.safetensors"))

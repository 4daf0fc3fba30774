"""Open activation arrays: `.npy` and safetensors files, NumPy arrays and PyTorch tensors."""

from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
lazy from gguf.utility import SafetensorsLocal
lazy from safetensors import SafetensorError, safe_open

from hedgelens.errors import InputError

_SAFETENSORS_DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}


def open_array(value: Any, source: str) -> np.ndarray:
    """Return `value` as an array of real numbers. A file is memory-mapped, never unpickled.

    Args:
        value: A path, an array, a tensor, or a list of arrays or tensors.
        source: The name of the array in error messages.
    """
    if isinstance(value, str | Path):
        path = Path(value).expanduser()
        array = _map_safetensors(path) if path.suffix == ".safetensors" else _map_npy(path)
    else:
        try:
            array = _convert_to_array(value)
        except (TypeError, RuntimeError, ValueError) as error:
            raise InputError(f"{source} is not an array: {error}") from None
    if array.dtype == np.dtype("V2"):  # np.save stores bfloat16 as two untyped bytes
        return array.view(ml_dtypes.bfloat16)
    if array.dtype.kind == "b" or not np.can_cast(array.dtype, np.longdouble):
        raise InputError(
            f"{source} has dtype {array.dtype}; expected real numbers. Convert it to float32 in "
            "the program that wrote it."
        )
    if array.dtype in (np.int16, np.uint16) and _has_float_bit_patterns(array):
        raise InputError(
            f"{source} has dtype {array.dtype}, with the bit patterns of either bfloat16 or "
            "float16. View it as the right one, such as X.view(ml_dtypes.bfloat16)."
        )
    return array


def _convert_to_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # A tensor may need gradients, be on a GPU, or be bfloat16.
        return value.detach().cpu().float().numpy()
    if isinstance(value, list | tuple) and any(hasattr(item, "detach") for item in value):
        return np.stack([_convert_to_array(item) for item in value])
    return np.asanyarray(value)


def _map_npy(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is not a .npy file of numbers: {error}") from None


def _map_safetensors(path: Path) -> np.ndarray:
    try:
        with safe_open(path, framework="numpy"):  # validates the header, but gives no offsets
            tensors = SafetensorsLocal(path).tensors
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{path} is not a safetensors file: {error}") from None
    if len(tensors) != 1:
        raise InputError(
            f"{path} has {len(tensors)} tensors ({', '.join(list(tensors)[:5])}); expected one. "
            "Save each layer to its own file, or load the file and pass the arrays by layer."
        )
    [tensor] = tensors.values()
    if tensor.dtype not in _SAFETENSORS_DTYPES or not tensor.data_range.size:
        raise InputError(
            f"{path} has dtype {tensor.dtype} and shape {list(tensor.shape)}; expected a "
            f"non-empty tensor of {', '.join(_SAFETENSORS_DTYPES)}."
        )
    dtype = np.dtype(_SAFETENSORS_DTYPES[tensor.dtype])
    return np.memmap(path, dtype, "r", tensor.data_range.offset, tensor.shape)


def _has_float_bit_patterns(array: np.ndarray) -> bool:
    """Return whether the exponent bits are those of 16-bit floats of moderate magnitude."""
    magnitudes = array.flat[:10_000].view(np.uint16) & 0x7FFF
    magnitudes = magnitudes[magnitudes > 0]
    is_moderate = (magnitudes >= 0x1000) & (magnitudes < 0x6000)
    return bool(len(magnitudes) and is_moderate.mean() > 0.95)

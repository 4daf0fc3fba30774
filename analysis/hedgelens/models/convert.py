"""Conversion from safetensors to GGUF, in chunks of rows and without PyTorch."""

import re
from collections.abc import Iterator
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy, which safetensors needs)
import numpy as np
from gguf import GGMLQuantizationType
from safetensors import SafetensorError, safe_open

from hedgelens.errors import InputError
from hedgelens.models.convert_tokenizer import write_tokenizer
from hedgelens.models.families import Layout, TensorSpec, read_layout
from hedgelens.models.model_directory import (
    WEIGHTS_FILE,
    build_unsupported_error,
    list_weight_files,
)
from hedgelens.progress import create_progress_bar

VALUES_PER_CHUNK = 2**21


def convert_to_gguf(model_directory: Path, output_path: Path, weights: str) -> None:
    """Write the model in `model_directory` as a GGUF file with the weight type `weights`."""
    layout = read_layout(model_directory)
    writer = gguf.GGUFWriter(output_path, layout.architecture)
    file_type = "ALL_F32" if weights == "f32" else f"MOSTLY_{weights.upper()}"
    writer.add_file_type(getattr(gguf.LlamaFileType, file_type))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in layout.metadata.items():
        add_field = writer.add_float32 if isinstance(value, float) else writer.add_uint32
        add_field(f"{layout.architecture}.{key}", value)
    write_tokenizer(writer, model_directory, layout.vocabulary_size)

    checkpoint = _Checkpoint(model_directory)
    requested_type = GGMLQuantizationType[weights.upper()]
    storage_types = {
        tensor: _choose_storage_type(tensor, requested_type)
        for tensor in _choose_tensors(layout, checkpoint)
    }
    for name, values in layout.constants.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    for tensor, storage_type in storage_types.items():
        byte_count = int(np.prod(gguf.quant_shape_to_byte_shape(tensor.shape, storage_type)))
        writer.add_tensor_info(
            tensor.gguf_name, tensor.shape, np.dtype(np.float32), byte_count, storage_type
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values in layout.constants.values():
        writer.write_tensor_data(values)
    for tensor, storage_type in create_progress_bar(
        "Converting", storage_types.items(), unit="tensor", delay=1
    ):
        chunks = [gguf.quantize(rows, storage_type) for rows in checkpoint.read_chunks(tensor)]
        writer.write_tensor_data(np.concatenate(chunks))
    writer.close()


class _Checkpoint:
    """The safetensors files in `directory`, indexed by tensor name without the model prefix."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._locations: dict[str, tuple[Path, str]] = {}
        for filename in list_weight_files(directory, (directory / WEIGHTS_FILE).exists()):
            try:
                self._index_file(directory / filename)
            except (SafetensorError, OSError) as error:
                raise self.build_incomplete_error(f"{filename}: {error}") from None

    def build_incomplete_error(self, reason: str) -> InputError:
        return InputError(f"The model in {self.directory} is truncated or incomplete: {reason}")

    def read_chunks(self, tensor: TensorSpec) -> Iterator[np.ndarray]:
        """Yield float32 row chunks in GGUF order, reopening the file to release its pages."""
        path, key = self._locations[tensor.source_name]
        row_count = self.shapes[tensor.source_name][0]
        if tensor.transposed or tensor.rotary_width or len(tensor.shape) == 1:
            chunk_rows = row_count
        else:
            chunk_rows = max(VALUES_PER_CHUNK // tensor.shape[1], 1)
        for start in range(0, row_count, chunk_rows):
            stop = min(start + chunk_rows, row_count)
            with safe_open(path, framework="np") as file:
                rows = file.get_slice(key)[start:stop].astype(np.float32)
            if tensor.rotary_width:
                halves = rows.reshape(-1, 2, tensor.rotary_width // 2, *rows.shape[1:])
                rows = halves.swapaxes(1, 2).reshape(rows.shape)
            yield np.ascontiguousarray(rows.T if tensor.transposed else rows)

    def are_equal(self, first: TensorSpec, second: TensorSpec) -> bool:
        chunk_pairs = zip(self.read_chunks(first), self.read_chunks(second), strict=True)
        return all(np.array_equal(*pair) for pair in chunk_pairs)

    def _index_file(self, path: Path) -> None:
        with safe_open(path, framework="np") as file:
            for key in file.keys():  # noqa: SIM118 (`file` is not iterable)
                tensor_slice = file.get_slice(key)
                if tensor_slice.get_dtype().startswith("F8"):
                    raise build_unsupported_error(f"weights of type {tensor_slice.get_dtype()}")
                source_name = re.sub(r"^(model|transformer)\.", "", key)
                self._locations[source_name] = path, key
                self.shapes[source_name] = tuple(tensor_slice.get_shape())


def _choose_tensors(layout: Layout, checkpoint: _Checkpoint) -> list[TensorSpec]:
    """Return the tensors to write. A tied matrix may be stored under either name, or both."""
    embedding, *other_tensors = layout.tensors
    output = layout.output_tensor
    has_output = output.source_name in checkpoint.shapes
    if layout.has_tied_embeddings and has_output and embedding.source_name not in checkpoint.shapes:
        embedding = embedding._replace(source_name=output.source_name)
    tensors = [embedding, *other_tensors]
    if has_output or not layout.has_tied_embeddings:
        tensors.append(output)
    for tensor in tensors:
        if tensor.source_name not in checkpoint.shapes:
            raise checkpoint.build_incomplete_error(f"it has no tensor {tensor.source_name}.")
        actual_shape = checkpoint.shapes[tensor.source_name]
        if actual_shape != tensor.source_shape:
            raise InputError(
                f"Tensor {tensor.source_name} in {checkpoint.directory} has shape {actual_shape}; "
                f"expected {tensor.source_shape} from config.json."
            )
    if has_output and checkpoint.are_equal(embedding, output):
        tensors.remove(output)
    return tensors


def _choose_storage_type(
    tensor: TensorSpec, requested_type: GGMLQuantizationType
) -> GGMLQuantizationType:
    if len(tensor.shape) == 1 or tensor.gguf_name == "position_embd.weight":
        return GGMLQuantizationType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[requested_type]
    return GGMLQuantizationType.F16 if tensor.shape[-1] % block_size else requested_type

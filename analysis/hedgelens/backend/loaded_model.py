"""A GGUF model loaded by llama.cpp."""

import ctypes
import functools
import json
import re
from collections import deque
from pathlib import Path
from typing import Any, Self

from hedgelens.backend.bindings import llama_cpp
from hedgelens.backend.devices import GPU_LAYERS_VARIABLE, plan_placement
from hedgelens.errors import HedgelensError, InputError
from hedgelens.models.control_tokens import SPECIAL_TOKENS_KEY
from hedgelens.models.sources import read_file_shape

_LOG_LEVEL_ERROR = 4
_OUT_OF_MEMORY_PATTERN = re.compile("alloc|memory", re.IGNORECASE)
_recent_errors: deque[str] = deque(maxlen=8)


@llama_cpp.llama_log_callback
def _record_error(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    if level == _LOG_LEVEL_ERROR:
        _recent_errors.append(text.decode(errors="replace").strip())


@functools.cache
def _initialise_backend() -> None:
    llama_cpp.llama_log_set(_record_error, ctypes.c_void_p())
    llama_cpp.llama_backend_init()


def pop_logged_error() -> str:
    """Return the first error that llama.cpp logged since the last call, and discard the rest."""
    reason = _recent_errors[0] if _recent_errors else "llama.cpp logged no error"
    _recent_errors.clear()
    return reason


class Model:
    """The GGUF model at `path`. With `vocabulary_only`, its weights are not loaded.

    Raises:
        InputError: If the file cannot be loaded, or the model is not a causal language model.
        HedgelensError: If there is not enough memory.
    """

    def __init__(self, path: Path, *, vocabulary_only: bool = False) -> None:
        _initialise_backend()
        _recent_errors.clear()
        self.shape = read_file_shape(path)
        self.placement = plan_placement(self.shape)
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = self.placement.gpu_layer_count
        if not self.placement.gpu_layer_count:  # or llama.cpp would send large batches to a GPU
            self._no_devices = ctypes.c_void_p()
            params.devices = ctypes.addressof(self._no_devices)
        # With mmap, repacked weights would be resident twice.
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        params.vocab_only = vocabulary_only
        handle = llama_cpp.llama_model_load_from_file(bytes(path), params)
        if not handle:
            reason = pop_logged_error()
            if _OUT_OF_MEMORY_PATTERN.search(reason):
                raise self.create_memory_error(path.name, reason)
            raise InputError(
                f"Cannot load {path}: it is truncated, or not a GGUF model that llama.cpp "
                f"supports ({reason})"
            )
        self.handle = handle
        self.memo: dict[str, Any] = {}  # values that are reused for as long as it is loaded
        vocabulary = llama_cpp.llama_model_get_vocab(handle)
        assert vocabulary is not None
        self.vocabulary = vocabulary
        self.architecture = self.get_metadata("general.architecture")
        # Empty unless hedgelens converted the model from safetensors.
        self.converted_token_metadata = json.loads(self.get_metadata(SPECIAL_TOKENS_KEY) or "{}")
        self.layer_count = llama_cpp.llama_model_n_layer(handle)
        self.width = llama_cpp.llama_model_n_embd(handle)
        self.vocabulary_size = llama_cpp.llama_vocab_n_tokens(vocabulary)
        self.context_length = llama_cpp.llama_model_n_ctx_train(handle)
        # Recurrent state cannot be truncated to a prefix, and reorders a batch by sequence.
        is_recurrent = llama_cpp.llama_model_is_recurrent(handle)
        self.is_recurrent = is_recurrent or llama_cpp.llama_model_is_hybrid(handle)
        is_causal = self.get_metadata(f"{self.architecture}.attention.causal") != "false"
        has_encoder = llama_cpp.llama_model_has_encoder(handle)
        if has_encoder or not is_causal or llama_cpp.llama_model_is_diffusion(handle):
            self.close()
            raise InputError(
                f"The {self.architecture} architecture does not write one token after another, "
                "so it cannot be probed; expected a causal language model."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.memo.clear()
        llama_cpp.llama_model_free(self.handle)

    def get_metadata(self, key: str) -> str:
        """Return the GGUF metadata value for `key`, or the empty string if there is none."""
        size = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), b"", 0)
        buffer = ctypes.create_string_buffer(max(size, 0) + 1)
        llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode()

    def create_memory_error(self, allocation: str, reason: str) -> HedgelensError:
        """Return the error for a failed `allocation`, with the `reason` that llama.cpp logged."""
        if self.placement.gpu_layer_count:
            advice = f"set {GPU_LAYERS_VARIABLE} below {self.placement.gpu_layer_count}"
        else:
            advice = "use a smaller quantisation"
        return HedgelensError(
            f"There is not enough memory for {allocation} on {self.placement} ({reason}). "
            f"Free some, or {advice}."
        )

    def is_end_of_turn(self, token: int) -> bool:
        """Return whether `token` ends the model's turn."""
        if self.converted_token_metadata:
            return token in self.converted_token_metadata["ends"]
        return llama_cpp.llama_vocab_is_eog(self.vocabulary, token)

    def get_suppressed_tokens(self) -> list[int]:
        """Return the token ids that the vocabulary excludes from sampling."""
        count = ctypes.c_int32()
        tokens = llama_cpp.llama_vocab_get_suppress_tokens(self.vocabulary, ctypes.pointer(count))
        return list(tokens[: count.value]) if tokens else []

"""The decoder's request and output types."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

HookPoint = (
    int | str
)  # a layer index for its output, or the name of a graph tensor of the same width

# Maps the last SELECTOR_CONTEXT_LENGTH token ids before a position to its target token ids.
TargetSelector = Callable[[Sequence[int]], tuple[int, ...]]
SELECTOR_CONTEXT_LENGTH = 4  # enough tokens to hold one UTF-8 character


def _hash_vector(vector: np.ndarray) -> str:
    return hashlib.sha256(np.asarray(vector, "<f4").tobytes()).hexdigest()


@dataclass(frozen=True)
class Edit:
    """Add `vector`, shape `(width,)`, to the output of `layer` at `anchor`.

    Anchor 0 is the last prompt token, and -1 the token before it. With `replaces`, `vector`
    replaces the output instead.
    """

    anchor: int
    layer: int
    vector: np.ndarray
    replaces: bool = False

    @property
    def anchors(self) -> tuple[int]:
        """`anchor` as a sequence, like the `anchors` of the other edit types."""
        return (self.anchor,)

    @property
    def vector_hash(self) -> str:
        """The SHA-256 of `vector` as little-endian float32."""
        return _hash_vector(self.vector)


@dataclass(frozen=True)
class Steering:
    """Add `vector`, shape `(width,)`, to the output of `layer` at each of `anchors`.

    The default is every anchor from 0 on: each activation that produces an output token. Negative
    anchors are prompt positions, as for `Edit`.
    """

    layer: int
    vector: np.ndarray
    anchors: Sequence[int] | None = None

    @property
    def vector_hash(self) -> str:
        """The SHA-256 of `vector` as little-endian float32."""
        return _hash_vector(self.vector)


@dataclass(frozen=True)
class Ablation:
    """Project `direction`, shape `(width,)`, out of the output of `layer` at each of `anchors`.

    `direction` may have any nonzero norm. `anchors` is as for `Steering`.
    """

    layer: int
    direction: np.ndarray
    anchors: Sequence[int] | None = None

    @property
    def vector(self) -> np.ndarray:
        """`direction`, under the name that the other edit types use."""
        return self.direction

    @property
    def vector_hash(self) -> str:
        """The SHA-256 of `direction` as little-endian float32."""
        return _hash_vector(self.direction)


AnyEdit = Edit | Steering | Ablation


@dataclass(frozen=True)
class Request:
    """Continue `prompt` with `forced_tokens`, then with up to `max_tokens` sampled ones.

    A rollout is a request whose prompt includes the start of an earlier response: the decoder
    detects the shared prefix. A replay is a request with only forced tokens. `name` identifies the
    prompt in error messages. `should_stop` receives the output tokens after each sampled one, and
    ends the sequence by returning true.
    """

    name: str
    prompt: Sequence[int]
    forced_tokens: Sequence[int] = ()
    max_tokens: int = 0
    temperature: float = 0.0
    seed: int = 0
    edits: Sequence[AnyEdit] = ()
    should_stop: Callable[[list[int]], bool] | None = None
    excluded_first_token: int | None = None  # never sampled as the first output token
    other_target_selectors: Sequence[TargetSelector] = ()  # for `Output.other_target_scores`

    @property
    def max_output_length(self) -> int:
        """The maximum number of output tokens."""
        return len(self.forced_tokens) + self.max_tokens


@dataclass
class Output:
    """The result of one request, with one entry per forced or sampled token.

    The end-of-turn token is excluded.
    """

    index: int  # of the request
    tokens: list[int] = field(default_factory=list)
    ended: bool = False  # the model sampled an end-of-turn token
    is_exact: bool = False  # bit-identical on every machine
    # Activations by hook point, shape (token_count, width). Row i produced token i.
    activations: dict[HookPoint, np.ndarray] = field(default_factory=dict)
    activation_hashes: dict[int, str] = field(
        default_factory=dict
    )  # activation hashes by layer, if recorded
    # Only if the logits were computed:
    logit_gap: list[float] = field(default_factory=list)  # highest logit minus this token's
    margin: list[float] = field(default_factory=list)  # highest logit minus second highest
    logit_summaries: list[Any] = field(default_factory=list)  # from `summarize_logits`, if given
    # At temperature 1, in nats, and only if the decoder was given target token ids:
    log_probability: list[float] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)
    target_probability: list[float] = field(default_factory=list)
    is_target: list[bool] = field(default_factory=list)
    # Those last two for each of the request's `other_target_selectors`, token after token.
    other_target_scores: list[float] = field(default_factory=list)

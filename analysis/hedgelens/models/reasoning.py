"""Locating the end of a reasoning block, where the response starts."""

import bisect
import itertools
import re
from collections.abc import Collection, Sequence

from hedgelens.models.control_tokens import REASONING_MARKER_PATTERN, build_alternation

# Each maps an opening marker to its closing marker.
_DEFAULT_MARKERS = {"<think>": "</think>"}
_KNOWN_MARKERS = {
    **{f"<{name}>": f"</{name}>" for name in ("thinking", "thought", "reasoning", "seed:think")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>": "<channel|>",
}
# In the channel format, only the body of the message in the final channel is the response.
_CHANNEL_MARKERS = dict.fromkeys(
    ("<|start|>", "<|channel|>"), ("<|end|>", "<|channel|>final<|message|>")
)
_OPENING_TO_CLOSING = {"start": "end", "START": "END", "begin": "end", "prefix": "suffix"}


class ReasoningParser:
    """Finds reasoning markers in text, since a marker may consist of several tokens.

    A marker that is a control token counts anywhere. Any other counts only at the start of a turn,
    since a response may quote it. `turn_header` is always what the chat template writes between
    the last message and the model's output.
    """

    def __init__(self, control_tokens: Collection[str], template: str, thinking: bool) -> None:
        model_markers = _find_model_markers(control_tokens, template)
        is_requested = thinking and bool(template)
        channel_markers = _CHANNEL_MARKERS if "<|channel|>" in control_tokens else {}
        self.expects_reasoning = bool(model_markers or channel_markers) or is_requested

        pairs = _DEFAULT_MARKERS | model_markers
        if is_requested:
            pairs |= _KNOWN_MARKERS
        closers = {opener: (closer,) for opener, closer in pairs.items()} | channel_markers
        markers = {*closers}.union(*closers.values())
        self._closers = {
            opener.encode(): [closer.encode() for closer in alternatives]
            for opener, alternatives in closers.items()
        }
        self._control_markers = {
            marker.encode() for marker in markers if marker.startswith(tuple(control_tokens))
        }
        self._pattern = re.compile(build_alternation(markers).encode())
        self.unknown_markers = set(filter(REASONING_MARKER_PATTERN.match, control_tokens)) - markers

    def has_closed_block(self, turn_header: bytes) -> bool:
        """Return whether `turn_header` holds a complete block, as it does with thinking off."""
        if not self._pattern.search(turn_header):
            return False
        return self.find_response_start(turn_header, []) == 0

    def is_opener_prefix(self, output: bytes) -> bool:
        """Return whether the `output` so far is a prefix of an opening marker."""
        prefix = output.lstrip()
        return bool(prefix) and any(opener.startswith(prefix) for opener in self._closers)

    def find_leading_opener(self, text: str) -> str | None:
        """Return the opening marker that `text` starts with after whitespace, if any."""
        match = self._pattern.match(text.lstrip().encode())
        if match and match[0] in self._closers:
            return match[0].decode()
        return None

    def find_missing_closer(self, turn_header: str, output: str = "") -> str | None:
        """Return the marker that closes the block that is open after `output`, if one is."""
        pending_closers, _ = self._scan(turn_header.encode(), output.encode())
        return pending_closers[-1].decode() if pending_closers else None

    def find_response_start(self, turn_header: bytes, pieces: Sequence[bytes]) -> int | None:
        """Return how many of `pieces` precede the response, or None if the block is still open."""
        pending_closers, start_offset = self._scan(turn_header, b"".join(pieces))
        if pending_closers:
            return None
        if not start_offset:
            return 0
        piece_offsets = list(itertools.accumulate(map(len, pieces), initial=len(turn_header)))
        return bisect.bisect_left(piece_offsets, start_offset)

    def _scan(self, turn_header: bytes, output: bytes) -> tuple[list[bytes], int]:
        """Return the closers of the open block, and the byte offset after the last closed one."""
        text = turn_header + output
        start_offset = 0
        pending_closers: list[bytes] = []
        for match in self._pattern.finditer(text):
            marker = match[0]
            if marker in pending_closers:
                pending_closers, start_offset = [], match.end()
                continue
            is_at_turn_start = not text[len(turn_header) : match.start()].strip()
            if pending_closers or not (marker in self._control_markers or is_at_turn_start):
                continue
            if marker in self._closers:
                pending_closers = self._closers[marker]
            elif not start_offset:  # some models omit the opening marker
                start_offset = match.end()
        return pending_closers, start_offset


def _find_model_markers(control_tokens: Collection[str], template: str) -> dict[str, str]:
    """Return the marker pairs that occur in the model's vocabulary or chat template."""
    markers = {
        opener: closer
        for opener, closer in (_DEFAULT_MARKERS | _KNOWN_MARKERS).items()
        if opener in control_tokens or opener in template
    }
    for opener in control_tokens:
        if opener not in markers and (closer := _infer_closer(opener, control_tokens)):
            markers[opener] = closer
    return markers


def _infer_closer(opener: str, control_tokens: Collection[str]) -> str | None:
    if not REASONING_MARKER_PATTERN.match(opener):
        return None
    candidates = [f"{opener[:index]}/{opener[index:]}" for index in (1, 2)]
    candidates += [opener.replace(old, new) for old, new in _OPENING_TO_CLOSING.items()]
    for candidate in candidates:
        if candidate != opener and candidate in control_tokens:
            return candidate
    return None

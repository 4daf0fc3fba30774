"""The layers of a model that correspond to those of the original study."""

from collections.abc import Sequence
from dataclasses import dataclass

from hedgelens.errors import InputError

# The original study's layers, as fractions of its 30.
_PROBED_DEPTHS = (5 / 30, 10 / 30, 15 / 30, 20 / 30, 25 / 30, 28 / 30)
_MAIN_DEPTH = 25 / 30
_PAIR_DEPTHS = (20 / 30, 28 / 30)


@dataclass(frozen=True)
class LayerSelection:
    """The layers that are probed, the main one, and the one or two that are probed together."""

    probed: tuple[int, ...]
    main: int
    pair: tuple[int, ...]


def select_layers(layer_count: int, requested_layers: Sequence[int] | None) -> LayerSelection:
    """Return `requested_layers`, or by default those at the original study's relative depths."""
    default_layers = [min(round(depth * layer_count), layer_count - 1) for depth in _PROBED_DEPTHS]
    probed_layers = sorted(set(requested_layers or default_layers))
    if probed_layers[-1] >= layer_count:
        raise InputError(
            f"probes.layers: layer {probed_layers[-1]} is out of range: this model has layers 0 to "
            f"{layer_count - 1}."
        )

    def find_nearest_layer(depth: float) -> int:
        return min(probed_layers, key=lambda layer: abs(layer - round(depth * layer_count)))

    pair = sorted(set(map(find_nearest_layer, _PAIR_DEPTHS)))
    return LayerSelection(tuple(probed_layers), find_nearest_layer(_MAIN_DEPTH), tuple(pair))

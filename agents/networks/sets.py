"""Encoders for sets and graphs, whose features depend on neither padding nor order."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from batchers.wrappers import PaddedSpace

from .layers import linear

_WIDTH = 64  # the number of features of one item


class SetEncoder(nn.Module):
    """Encodes the padded sequence or graph at `key` as features `[n, size]`.

    A sequence is one set. A graph is two: its nodes, and its edges, each of which also has the
    features of the two nodes that it links.

    Args:
        space: the space that `PadObservation` made.
        key: its key in a batch, such as `frame/cities`.
        make_encoder: takes the space and the key of an item, and returns the encoder of one item.
    """

    def __init__(
        self, space: PaddedSpace, key: str, make_encoder: Callable[[Space[Any], str], Any]
    ) -> None:
        super().__init__()
        self.key, self._first = key, "nodes" if "nodes" in space.item_spaces else "items"
        encoders = {n: make_encoder(part, f"{key}/{n}") for n, part in space.item_spaces.items()}
        self._names, self.item_encoders = list(encoders), nn.ModuleList(encoders.values())
        sizes = [encoders[self._first].size]
        if self._first == "nodes":
            sizes.append(2 * sizes[0] + (encoders["edges"].size if "edges" in encoders else 0))
        self.pools = nn.ModuleList(map(DeepSet, sizes))
        self.size = len(sizes) * DeepSet.size

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        items = {}  # by name, the features [n, L, ...] of each item
        for name, encoder, mask_key in self.parts():
            rows = {key: observation[key].flatten(0, 1) for key in encoder.keys}
            items[name] = encoder(rows).unflatten(0, observation[mask_key].shape)
        if self._first == "items":
            return self.pools[0](items["items"], observation[f"{self.key}/mask"])
        nodes, links = items.pop("nodes"), observation[f"{self.key}/edge_links"]
        ends = [nodes.gather(1, links[:, :, end, None].expand_as(nodes)) for end in (0, 1)]
        edges = torch.cat([*ends, *items.values()], 2)
        pooled_nodes = self.pools[0](nodes, observation[f"{self.key}/node_mask"])
        pooled_edges = self.pools[1](edges, observation[f"{self.key}/edge_mask"])
        return torch.cat([pooled_nodes, pooled_edges], 1)

    def parts(self) -> Iterator[tuple[str, Any, str]]:
        """The name, the encoder and the mask's key of the items, or of the nodes and edges."""
        masks = {"items": "mask", "nodes": "node_mask", "edges": "edge_mask"}
        for name, encoder in zip(self._names, self.item_encoders, strict=True):
            yield name, encoder, f"{self.key}/{masks[name]}"


class DeepSet(nn.Module):
    """Applies one network to every item, and pools the results (Zaheer et al., 2017).

    Its features are the mean and the maximum over the real items, and the logarithm of their count.
    An empty set gives zeros.
    """

    size = 2 * _WIDTH + 1

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.first, self.second = linear(n_features, _WIDTH), linear(_WIDTH, _WIDTH)

    def forward(self, items: Tensor, mask: Tensor) -> Tensor:
        """Map `items` `[n, L, n_features]` with their `mask` `[n, L]` to `[n, size]`."""
        features = self.second(self.first(items).relu()).relu()
        # No real feature is negative, so zeros in the padding change no sum and no maximum.
        features = torch.where(mask[:, :, None], features, 0)
        count = mask.float().sum(1, keepdim=True)
        mean = features.sum(1) / count.clamp(min=1)
        return torch.cat([mean, features.amax(1), count.log1p()], 1)

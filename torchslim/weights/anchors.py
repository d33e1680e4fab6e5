"""Finds where nets may lie in a checkpoint, from names alone. Needs no torch."""

from collections.abc import Sequence
from typing import NamedTuple

from torchslim.nets.registry import ZOO


class Anchor(NamedTuple):
    net: str
    prefix: str  # Everything before the net's own names, with the closing slash.

    @property
    def has_slims_scope(self) -> bool:
        return f"/{self.prefix}".endswith(f"/{ZOO[self.net].scope}/")


def find_anchors(names: Sequence[str], net: str | None = None) -> list[Anchor]:
    """Each place where a net's first kernel is. Of a net's widths, only the first is listed."""
    kernels = [f"/{name}" for name in names if name.endswith(("weights", "kernel"))]
    distinct = {(each.scope, each.stem): name for name, each in reversed(ZOO.items())}
    anchors = []
    for name in [net] if net else sorted(distinct.values()):
        for kernel in kernels:
            before, stem, leaf = kernel.rpartition(f"/{ZOO[name].stem}/")
            if stem and "/" not in leaf:
                anchors.append(Anchor(name, f"{before}/"[1:]))
    return [anchor for anchor in dict.fromkeys(anchors) if not _is_inner(anchor, anchors)]


def _is_inner(anchor: Anchor, anchors: Sequence[Anchor]) -> bool:
    """Nets reuse their first layer's name deeper down."""
    return not anchor.has_slims_scope and any(
        other.net == anchor.net and other != anchor and anchor.prefix.startswith(other.prefix)
        for other in anchors
    )

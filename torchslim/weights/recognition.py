"""Tells from names and shapes which net a checkpoint holds, and with which options."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from torchslim.errors import CheckpointError, UsageError, listing
from torchslim.nets.net import AUX, Net, family_defaults
from torchslim.nets.registry import ZOO
from torchslim.weights.anchors import Anchor, find_anchors
from torchslim.weights.filling import Matching, match
from torchslim.weights.naming import variables_of
from torchslim.weights.source import Source

_USUAL_SIZES = 224, 256, 192, 160, 128, 112, 96, 64, 48, 32, 28, 331, 384, 448, 512
_AUX_KERNEL = re.compile(rf"{AUX}/Conv2d_2a[^/]*/weights")


class Recognised(NamedTuple):
    net: str
    prefix: str
    options: dict[str, Any]  # Those that differ from the net's defaults.
    found: int
    absent: int


def recognise(source: Source, net: str | None = None, scope: str | None = None) -> Recognised:
    names = source.variable_names()
    anchors = find_anchors(names, net)
    if scope is not None:
        wanted = f"{scope.strip('/')}/".lstrip("/")
        exact = [anchor for anchor in anchors if anchor.prefix == wanted]
        anchors = exact or [anchor for anchor in anchors if anchor.prefix.startswith(wanted)]
    named = {anchor.prefix for anchor in anchors if anchor.has_slims_scope}
    best: dict[str, Recognised] = {}
    for anchor in anchors:
        if anchor.prefix in named and not anchor.has_slims_scope:
            continue
        each = _examine(source, anchor, keep_name=net is not None)
        convincing = anchor.has_slims_scope or net or each.found >= min(3 * each.absent, 40)
        rival = best.get(anchor.prefix, each)
        if convincing and (each.found, -each.absent) >= (rival.found, -rival.absent):
            best[anchor.prefix] = each
    if len(best) > 1:
        places = listing(f"{each.prefix.rstrip('/')} ({each.net})" for each in best.values())
        raise CheckpointError(f"{source.title} holds several nets: {places}. Pass --scope.")
    if best:
        return best.popitem()[1]
    scopes = listing(dict.fromkeys(name.split("/")[0] for name in names if name != "global_step"))
    place = f" under {scope}" if scope else ""
    raise CheckpointError(
        f"{source.title} holds no {net or 'net that torchslim knows'}{place}. Its scopes are "
        f"{scopes}. torchslim.io.read_checkpoint gives its arrays, and torchslim.restore fills "
        "a module of your own."
    )


def _examine(source: Source, anchor: Anchor, keep_name: bool) -> Recognised:
    name, prefix = anchor
    architecture, defaults = ZOO[name], family_defaults(name)
    own = [each[len(prefix) :] for each in source.variable_names() if each.startswith(prefix)]

    def kernel(layer: str) -> tuple[int, ...]:
        stored = (n for n in own if n.startswith(layer) and n[len(layer) :] in _KERNEL_LEAVES)
        return source.shape(prefix + next(stored, "")) or ()

    options: dict[str, Any] = {}
    if len(shape := kernel(architecture.stem)) == 4 and shape[2] != architecture.in_channels:
        options["in_channels"] = shape[2]
    if shape := kernel(architecture.classifier):
        options["num_classes"] = shape[-1]
    traces = {
        "create_aux_logits": any(each.startswith(f"{AUX}/") for each in own),
        "batch_norm_scale": 2 * sum(n.endswith("/gamma") for n in own)
        > sum(n.endswith("/moving_mean") for n in own),
    }
    options |= {key: value for key, value in traces.items() if defaults.get(key, value) != value}

    def trial(extra: dict[str, Any]) -> Matching:
        return match(variables_of(Net(name, **{**options, **extra})), source, prefix)

    matching = trial({})
    if "depth_multiplier" in defaults and matching.misshapen and not keep_name:
        extra, matching = _best(matching, trial, _widths(trial({"depth_multiplier": 1.0})))
        options |= extra
    aux_kernel = next((kernel(n.rpartition("/")[0]) for n in own if _AUX_KERNEL.fullmatch(n)), ())
    sized = [v for v, _ in matching.misshapen if v.tensor.ndim == 2 and AUX not in v.name]
    if sized or (
        aux_kernel and any(AUX in v.name for v, _ in matching.misshapen + matching.missing)
    ):
        sizes: list[dict[str, Any]] = [{"image_size": size} for size in _USUAL_SIZES]
        sizes += [{"aux_kernel_size": aux_kernel[:2]}] if len(aux_kernel) == 4 else []
        extra, matching = _best(matching, trial, iter(sizes))
        options |= extra
    for preset, each in ZOO.items():
        if (
            each.scope == architecture.scope
            and each.options.items() <= options.items()
            and each.options
        ):
            name, options = preset, {k: v for k, v in options.items() if k not in each.options}
    absent = len(matching.missing) + len(matching.misshapen)
    return Recognised(name, prefix, options, len(matching.found), absent)


_KERNEL_LEAVES = "/weights", "/kernel", "/depthwise_weights"


def _best(
    matching: Matching, trial: Any, candidates: Iterator[dict[str, Any]]
) -> tuple[dict[str, Any], Matching]:
    """The first candidate under which the most variables are found."""
    chosen: dict[str, Any] = {}
    for candidate in candidates:
        try:
            attempt = trial(candidate)
        except UsageError:
            continue
        if len(attempt.found) > len(matching.found):
            chosen, matching = candidate, attempt
        if not matching.misshapen and not matching.missing:
            break
    return chosen, matching


def _widths(at_full_width: Matching) -> Iterator[dict[str, Any]]:
    """Multipliers that could give the file's widths, the roundest first."""
    pairs = [
        (variable.layout.stored[0], (at_full_width.source.shape(name) or (0,))[0])
        for variable, name in at_full_width.found + at_full_width.misshapen
        if name.endswith("/moving_mean")
    ]
    if not pairs:
        return
    full, stored = np.array(pairs).T
    ratios = (stored / full)[(stored > stored.min()) | (full == full.max())]
    typical, lowest_possible = float(np.median(ratios)), float(ratios.max())
    multipliers = [round(typical, digits) for digits in (1, 2)]
    multipliers += [round(lowest_possible, 3), lowest_possible + 1e-9]
    for floor in {}, {"min_depth": int(stored.min())}:
        yield from ({"depth_multiplier": m, **floor} for m in dict.fromkeys(multipliers))

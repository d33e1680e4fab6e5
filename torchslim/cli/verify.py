"""Run a checkpoint in TensorFlow and in PyTorch, and compare each end point."""

from collections.abc import Sequence

from torchslim.cli.flags import Flags
from torchslim.cli.printing import show, show_table
from torchslim.errors import ExportError, plural
from torchslim.settings.export import VerifySettings


def run(argv: Sequence[str]) -> None:
    flags = Flags("verify --ckpt CHECKPOINT [flags]", __doc__, argv)
    flags.add_settings(VerifySettings)
    given = flags.parse()

    from torchslim.export.verifying import verify

    result = verify(**given)
    show(f"Reference: {result.reference}\n")
    rows = (
        [name, "x".join(map(str, shape)), f"{gap:.1e}", "DIFFERS" if gap > result.tolerance else ""]
        for name, shape, gap in result.end_points
    )
    show_table(["end point", "shape", "difference", ""], rows)
    if failure := result.first_failure:
        raise ExportError(
            f"The first layer that differs is {failure.name}: {failure.difference:.1e}, against a "
            f"tolerance of {result.tolerance:g}."
        )
    largest = max(each.difference for each in result.end_points)
    show(
        f"\nAll {len(result.end_points)} end points agree on {plural(result.image_count, 'image')}."
        f" The largest difference is {largest:.1e}, and the tolerance {result.tolerance:g}."
    )

import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest

import torchslim
from torchslim.cli import run
from torchslim.cli.flags import Flags

ROOT = Path(__file__).parent.parent
LAYERS = ["io", "nets", "fast", "data", "weights", "train", "export", "cli"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_python_examples_run(page, small_checkpoint, records, photos):
    for name in "model.ckpt", "inception_v3.ckpt":
        torchslim.convert(small_checkpoint, name)
    shutil.copytree(records, "flowers"), shutil.copy(photos / "red/0.jpg", "rose.jpg")
    exec("\n".join(blocks(page, "python")), {})
    assert torchslim.load("out").name == "mobilenet_v1_025"


@pytest.mark.parametrize(
    "page", ["README.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*"))]
)
def test_documented_commands_parse(page, monkeypatch):
    parse = Flags.parse

    def parse_and_stop(flags):
        raise SystemExit(parse(flags))

    monkeypatch.setattr(Flags, "parse", parse_and_stop)
    text = (
        "".join(blocks(page, "sh"))
        .replace("\\\n", " ")
        .replace("torchslim-train", "torchslim train")
    )
    for command in re.findall(r"\btorchslim (\w.*)", text):
        with pytest.raises(SystemExit):
            run(shlex.split(command, comments=True))


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    above = {f"torchslim.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]}
    for path in (ROOT / "torchslim" / layer).rglob("*.py"):
        imports = (
            n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)
        )
        assert not {".".join(node.module.split(".")[:2]) for node in imports} & above, path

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


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    for path in (ROOT / "torchslim").rglob("*.py"):
        layer = path.relative_to(ROOT / "torchslim").parts[0]
        if layer.startswith("__"):
            continue
        above = LAYERS[LAYERS.index(layer) + 1 :] if layer in LAYERS else LAYERS
        assert layer in LAYERS or layer.endswith(".py"), f"{layer} has no place in the order"
        banned = [f"torchslim.{name}." for name in above]
        banned += ["tensorflow.", "tf_slim.", "tf_keras."] * (layer != "export")
        banned += ["torch."] * (layer == "io")
        assert not [name for name in imports_of(path) if f"{name}.".startswith((*banned,))], path

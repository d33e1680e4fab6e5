import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest
from goldens import fill_synthetic
from helpers import python

import torchslim

ROOT = Path(__file__).parent.parent
LAYERS = ["io", "nets", "fast", "data", "weights", "train", "export", "cli"]


PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory, photos, small_checkpoint):
    """What the manual takes its reader to have, in small."""
    folder = tmp_path_factory.mktemp("reader")
    model = torchslim.create_model(
        "inception_v3", num_classes=3, depth_multiplier=0.1, image_size=107
    )
    torchslim.save(fill_synthetic(model), folder / "inception_v3.ckpt")
    torchslim.convert(small_checkpoint, folder / "model.ckpt")
    torchslim.data.build_dataset(photos, folder / "flowers", dataset_name="flowers")
    (
        shutil.copytree(photos, folder / "photos"),
        shutil.copy(photos / "red/0.jpg", folder / "rose.jpg"),
    )
    return folder


@pytest.mark.parametrize(
    "page", [p for p in PAGES if re.search("torchslim", blocks(p, "(?:sh|python)"))]
)
def test_the_manuals_commands_and_examples_run(page, readers_files, cli):
    shutil.copytree(readers_files, ".", dirs_exist_ok=True)
    before = set(Path().rglob("*"))
    for line in blocks(page, "sh").replace("\\\n", " ").splitlines():
        words = shlex.split(line.replace("torchslim-train", "torchslim train"), comments=True)
        words += ["--max_number_of_steps=2", "--batch_size=4", "--clone_on_cpu"] * (
            "train" in words
        )
        match words:
            case ["torchslim", *arguments]:
                cli(*arguments)
            case ["python", script, *arguments]:
                python(ROOT / script, *arguments)
            case ["torchrun", *arguments]:
                python("-m", "torch.distributed.run", "--local_addr=127.0.0.1", *arguments)
            case [script, *_]:  # These install packages, or run these very tests.
                assert (ROOT / script).parent.name == "scripts" and (ROOT / script).is_file()
    exec(blocks(page, "python"), {})
    assert set(Path().rglob("*")) > before


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", (ROOT / page).read_text("utf-8")):
        text = ((ROOT / page).parent / target if target else ROOT / page).read_text("utf-8")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings]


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

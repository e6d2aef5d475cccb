"""docs/recipes.md as it stands, and the benchmark of whole models. They download two models."""

import importlib.util
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
from ranks import run
from test_package import free_port

ROOT = Path(__file__).parents[2]
BLOCKS = [
    block
    for block in runpy.run_path(ROOT / "tests" / "manual" / "pages.py")["blocks"]()
    if block.page == "docs/recipes.md"
]
# A recipe is a program and then the command that starts it, whose last word is the program's name.
RECIPES = {
    Path(command.text.split()[-1]).name: (program.text, command.text)
    for program, command in zip(BLOCKS[::2], BLOCKS[1::2], strict=True)
}

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="frameworks.txt is not installed"
)


def run_command(command, folder):
    port = str(free_port())
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        # These stand for torchrun's options.
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": port,
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TORCH_EXTENSIONS_DIR": str(folder),
    }
    done = run("bash", "-c", command, cwd=folder, env=environment)
    assert "rlx WARN" not in done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_gloos_result(name, tmp_path):
    program, command = RECIPES[name]
    assert "rlx" not in program
    (tmp_path / name).write_text(program)
    on_gloo = command.replace("RLX_REPLACE_GLOO=1", "RLX_REPLACE_GLOO=0").strip()
    # Gloo aborts if its thread frees a tensor while Python exits, so only its result counts.
    gloo = run_command(f"{on_gloo} || true", tmp_path)
    ours = run_command(command, tmp_path)

    assert (gloo.count("RLX_REPLACE_GLOO"), ours.count("RLX_REPLACE_GLOO")) == (0, 1), ours
    assert "result: " in gloo, gloo
    [result] = re.findall("result: .*", gloo)
    assert re.findall("result: .*", ours) == [result]
    assert "nan" not in result


@pytest.mark.parametrize("workload", ["decode", "train"])
def test_the_benchmark_of_models_runs(workload, tmp_path):
    benchmark = ROOT / "python" / "benchmarks" / "models.py"
    command = (
        f"torchrun --nproc-per-node 2 '{benchmark}' {workload} --rounds 1 --steps 1 --tokens 4"
    )
    assert "rlx and Gloo agree exactly" in run_command(command, tmp_path)

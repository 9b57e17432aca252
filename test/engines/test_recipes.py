from pathlib import Path

import pytest

TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("recipe", ["transformers", "deepspeed", "trainer"])
def test_two_cpu_ranks_give_the_result_of_one(engine, build, recipe):
    recipes, script = engine("recipes"), Path(__file__).with_name("recipes.py")
    # DeepSpeed compiles its own all-reduce when it starts, with the environment's ninja.
    variables = {"PATH": f"{Path(recipes.python).parent}:{recipes.env['PATH']}"}
    variables["TORCH_EXTENSIONS_DIR"] = str(build / "engines/cache/extensions")
    output = recipes.run(*TORCHRUN, "--nproc-per-node", "2", script, recipe, **variables)
    assert output.count(f"PASS {recipe}") == 2

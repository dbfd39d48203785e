"""The recipes' flags are released API. The fixture lists those of the first release."""

import dataclasses
import functools
import importlib
import json
from pathlib import Path

import pytest
from _cli import run

ROOT = Path(__file__).parents[2]
RELEASED = json.loads((ROOT / "tests/fixtures/recipe_flags.json").read_bytes())
CONFIGS = [*RELEASED, "mnist_fashion", "mnist_ten_classes", "mnist_thresholded", "mnist_wide_ball"]


def parsed(recipe, words):
    """What the recipe's `main` would be called with, as JSON values. It is not run."""
    main = functools.wraps(importlib.import_module(recipe).main)(lambda **settings: settings)
    settings = run(main, words)
    for name, value in list(settings.items()):
        if dataclasses.is_dataclass(value):
            settings |= {f"{name}.{field}": part for field, part in vars(value).items()}
    return json.loads(json.dumps(settings, default=str))


@pytest.mark.parametrize("recipe", RELEASED)
def test_each_released_flag_is_accepted_and_keeps_its_default(recipe):
    defaults, required = RELEASED[recipe]["defaults"], RELEASED[recipe]["required"]
    texts = {name: v if isinstance(v, str) else json.dumps(v) for name, v in defaults.items()}
    underscored = [f"--{name}={text}" for name, text in texts.items()]
    dashed = [
        f"--{name if '.' in name else name.replace('_', '-')}={text}"
        for name, text in texts.items()
    ]
    for words in ([], underscored, dashed):
        settings = parsed(recipe, required + words)
        assert {name: settings[name] for name in defaults} == defaults


@pytest.mark.parametrize("config", CONFIGS)
def test_each_released_config_is_still_shipped_and_read(config):
    recipe = "mnist" if config.startswith("mnist") else config
    words = ["--config", str(ROOT / f"recipes/configs/{config}.yaml")]
    settings = parsed(recipe, words + (["table.csv"] if recipe == "audit" else []))
    assert settings.keys() >= RELEASED[recipe]["defaults"].keys()

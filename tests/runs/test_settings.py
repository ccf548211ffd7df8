import dataclasses

import pytest

from iterqa_fast import models
from iterqa_fast.errors import InputError
from iterqa_fast.runs.settings import Settings, merge_changes, parse_option, read_config
from iterqa_fast.training.presets import PRESETS, preset
from tests.commands import iterqa, read_json


def rates(total, **values):
    settings = Settings("iterative", learning_rate=1.0, **values)
    return pytest.approx([settings.rate_at(step, total) for step in range(total)])


def test_schedules():
    assert rates(3) == [1, 1, 1]
    assert rates(5, schedule="stepwise", decay_rate=0.5, decay_steps=2) == [1, 1, 0.5, 0.5, 0.25]
    assert rates(4, schedule="linear") == [1, 0.75, 0.5, 0.25]
    assert rates(8, schedule="linear", flat_share=0.5) == [1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert rates(5, warmup_steps=4) == [0.25, 0.5, 0.75, 1, 1]


def test_every_model_has_a_preset():
    assert set(PRESETS) == set(models.NAMES)


@pytest.mark.parametrize(
    ("model", "clip", "decay"), [("match-lstm", 10, (0.95, 2500)), ("bidaf", 5, (0.9, 1500))]
)
def test_second_papers_presets(model, clip, decay):
    settings = preset(model)
    assert (settings.batch_size, settings.learning_rate, settings.clip_norm) == (20, 0.001, clip)
    assert (settings.schedule, settings.decay_rate, settings.decay_steps) == ("stepwise", *decay)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("epochs", 0),
        ("epochs", 2.5),
        ("batch_size", True),
        ("learning_rate", float("nan")),
        ("learning_rate", "fast"),
        ("holdout", 1),
        ("seed", -1),
        ("schedule", "cosine"),
        ("precision", "int8"),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(InputError, match=f"{name} must be .* got {value!r}"):
        preset("iterative").changed({name: value})


def test_every_setting_has_a_flag(files, tmp_path):
    values = dataclasses.asdict(
        Settings(
            "bidaf", {}, 2, 9, 0.02, "linear", 0.5, 7, 0.3, 4, 2.0, 0.1, 0.9, 40, 6, 0.2, 5, "tf32"
        )
    )
    del values["options"], values["no_answer"], values["word_pieces"], values["piece_dimensions"]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]
    iterqa("train", *files.flags, *flags, "--max-steps", 1, "--out", tmp_path)
    config = read_json(tmp_path / "config.json")
    assert {"model": config["model"], **config["settings"]} == values


def test_flags_beat_the_config_file_which_beats_the_preset(files, tmp_path):
    path = tmp_path / "settings.toml"
    text = "\ufefflearning-rate = 0.5\r\nseed = 3\r\ndropout = 0.25\r\n[options]\r\nrounds = 4\r\n"
    path.write_bytes(text.encode())
    flags = ["--config", path, "--seed", 9, "--option", "rounds=3", "--max-steps", 1]
    iterqa("train", *files.flags, *flags, "--out", tmp_path / "run")
    config = read_json(tmp_path / "run/config.json")
    assert (config["settings"]["learning_rate"], config["settings"]["seed"]) == (0.5, 9)
    assert (config["options"]["dropout"], config["options"]["rounds"]) == (0.25, 3)
    assert config["settings"]["clip_norm"] == preset("iterative").clip_norm


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs = ", "not a TOML file"),
        ("epoch = 3", "no setting 'epoch'"),
        ("options = 3", "table"),
        ("epochs = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("epochs = " + "{a = " * 5000 + "1" + "}" * 5000, "nested too deeply"),
        ("epochs" + ".a" * 5000 + " = 1", "nested too deeply"),
        ("epochs = " + "9" * 5000, "not a TOML file"),
        ("#" * 70_000, "at most 65,536 bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_file_is_named(tmp_path, text, message):
    path = tmp_path / "settings.toml"
    path.write_text(text)
    with pytest.raises(InputError, match=f"settings.toml.*{message}"):
        read_config(path)


def test_options_keep_their_types():
    options = dict(map(parse_option, ["a=3", "b-c = true", "d=word", "e=0.5"]))
    assert merge_changes({"options": options})["options"] == {
        "a": 3,
        "b_c": True,
        "d": "word",
        "e": 0.5,
    }
    with pytest.raises(InputError, match="NAME=VALUE"):
        parse_option("rounds")

"""How each model is trained unless a flag or a config file says otherwise.

Sizes and dropout are the models' own defaults; a preset's `options` override them.
"""

from iterqa_fast.runs.settings import WHOLE_QUESTIONS, Settings

DEFAULT_MODEL = "iterative"

# Both papers train on the first 30 tokens of a question.
_PAPERS_QUESTION_TOKENS = 30

# Henighan gives the batch size and the clipping. The rate, its decay and the averaging are ours.
_ITERATIVE = Settings(
    model="iterative",
    epochs=4,
    batch_size=32,
    learning_rate=0.003,
    schedule="linear",
    flat_share=0.2,
    clip_norm=1.0,
    average_decay=0.999,
    max_question_tokens=_PAPERS_QUESTION_TOKENS,
)

_PLUS = _ITERATIVE.changed(
    {"model": "iterative-plus", "epochs": 6, "max_question_tokens": WHOLE_QUESTIONS}
)

# docs/results.md tells how these were chosen.
_MAX = _PLUS.changed(
    {
        "model": "iterative-max",
        "batch_size": 48,
        "learning_rate": 0.0025,
        "optimizer": "muon",
        "weight_decay": 0.1,
        "holdout": 0.02,
    }
)

# Hong and Wan's values.
_BIDAF = Settings(
    model="bidaf",
    epochs=10,
    batch_size=20,
    learning_rate=0.001,
    schedule="stepwise",
    decay_rate=0.9,
    decay_steps=1500,
    clip_norm=5.0,
    max_question_tokens=_PAPERS_QUESTION_TOKENS,
)

PRESETS = {
    settings.model: settings
    for settings in (
        _ITERATIVE,
        _ITERATIVE.changed({"model": "single-attention"}),
        _PLUS,
        _MAX,
        _BIDAF.changed({"model": "baseline"}),
        _BIDAF.changed(
            {"model": "match-lstm", "decay_rate": 0.95, "decay_steps": 2500, "clip_norm": 10.0}
        ),
        _BIDAF,
    )
}

# For a user's class, of which nothing is known, the rate is a little more careful.
_OWN = _PLUS.changed({"epochs": 4, "learning_rate": 0.002})

# The demo task needs a few hundred steps, too few for the presets' slow decays.
_DEMO_CHANGES = {
    "epochs": 1,
    "batch_size": 32,
    "learning_rate": 0.005,
    "schedule": "linear",
    "flat_share": 0.5,
    "holdout": 0.05,
}


# Steps as large as a new model's would undo what a trained one knows.
_FINE_TUNING_CHANGES = {"learning_rate": 0.001, "max_question_tokens": WHOLE_QUESTIONS}
_NO_ANSWER_HOLDOUT = 0.05


def preset(
    model: str, *, demo: bool = False, fine_tuning: bool = False, no_answer: bool = False
) -> Settings:
    """The default settings of `model`, for the kind of run that the switches describe."""
    settings = PRESETS.get(model) or _OWN.changed({"model": model})
    if demo:
        settings = settings.changed(_DEMO_CHANGES)
    if fine_tuning:
        settings = settings.changed(_FINE_TUNING_CHANGES)
    if fine_tuning and not demo:  # A user's file may have too few articles to spare one.
        settings = settings.changed({"holdout": 0.0})
    if no_answer:
        settings = settings.changed({"no_answer": True, "holdout": _NO_ANSWER_HOLDOUT})
    return settings

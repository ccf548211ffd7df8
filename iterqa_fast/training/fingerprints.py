"""How a resumed run recognises its data, wherever the files now are."""

from collections.abc import Mapping

from iterqa_fast.console import Terminal
from iterqa_fast.data import read_examples
from iterqa_fast.data.placing import LABELLING
from iterqa_fast.errors import InputError
from iterqa_fast.runs.config import vector_fingerprints
from iterqa_fast.runs.folder import RunFolder
from iterqa_fast.runs.layout import HOLDOUT
from iterqa_fast.training.inputs import Inputs

_FLAGS = {"vectors": "--vectors", "vocabulary": "--vectors", "train": "--train", "dev": "--dev"}


def fingerprints(inputs: Inputs) -> dict[str, str]:
    """Digests of the vectors and of the labelled questions, and the rules behind those labels."""
    corpora = {"train": inputs.train, **inputs.scored}
    digests = {name: corpus.fingerprint() for name, corpus in corpora.items()}
    return vector_fingerprints(inputs.vectors) | digests | {"labelling": str(LABELLING)}


def require_same_data(
    before: Mapping[str, str], inputs: Inputs, folder: RunFolder, terminal: Terminal
) -> None:
    """Refuses other data than the run in `folder` began with, as far as that can be told.

    A digest covers the labels too. If an earlier release made those, the same file may now give
    another digest, and only the run's held-out questions can show that it is another file.
    """
    now = fingerprints(inputs)
    before = {"vocabulary": now["vocabulary"], **before}  # Format 1 has no digest of the words.
    relabelled = before.get("labelling") != now["labelling"]
    for name, flag in _FLAGS.items():
        if before.get(name) == now.get(name):
            continue
        in_doubt = relabelled and name in ("train", "dev") and name in before and name in now
        if not in_doubt or (name == "train" and _lacks_held_out_questions(inputs, folder)):
            raise InputError(
                f"The {flag} data differs from what the run began with. "
                "Pass the same data, or start another run."
            )
        terminal.say(
            f"Warning: the {flag} data gives other labels than when an earlier release began this "
            "run. If the file is unchanged, that is because answers are now placed better."
        )


def _lacks_held_out_questions(inputs: Inputs, folder: RunFolder) -> bool:
    if not folder.has(HOLDOUT):
        return False
    held_out, _ = read_examples(folder.path / HOLDOUT, keep_unanswerable=True)
    asked = {(example.question, example.context) for example in inputs.whole.examples}
    return asked.isdisjoint((example.question, example.context) for example in held_out)

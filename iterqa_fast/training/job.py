"""`iterqa train`: settles a run's settings, data and folder, and hands them to the trainer."""

import dataclasses
import inspect
import shlex
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from iterqa_fast.answering import Reader
from iterqa_fast.answering.reader import open_reader
from iterqa_fast.console import Terminal
from iterqa_fast.data import Corpus, WordVectors
from iterqa_fast.data.files import locate
from iterqa_fast.errors import InputError
from iterqa_fast.models.adapter import TOKEN_VECTORS, Adapter
from iterqa_fast.models.blueprints import OptionError, is_class_name
from iterqa_fast.models.reader import SpanModel
from iterqa_fast.runs import outputs
from iterqa_fast.runs.config import Config, describe_settings
from iterqa_fast.runs.folder import RunFolder
from iterqa_fast.runs.layout import BEST, CONFIG, ENSEMBLE, LATEST, VECTORS
from iterqa_fast.runs.metrics import board_writer
from iterqa_fast.runs.rebuilding import unfit_options
from iterqa_fast.runs.settings import Settings
from iterqa_fast.runs.summary import write_summary
from iterqa_fast.training.fine_tuning import inherit_weights
from iterqa_fast.training.fingerprints import fingerprints, require_same_data
from iterqa_fast.training.inputs import Inputs, Sources, read_inputs
from iterqa_fast.training.plan import Plan, new_plan, read_plan_vectors, resumed_plan
from iterqa_fast.training.provenance import describe_process
from iterqa_fast.training.ranks import Ranks, join_ranks
from iterqa_fast.training.signals import Stopped
from iterqa_fast.training.steps import GraphedStep, PlainStep, step_class
from iterqa_fast.training.trainer import Controls, Trainer
from iterqa_fast.writing import is_private

_DEMO_ANSWERS = 3
_QUESTIONS_TRIED = 3


@dataclass(frozen=True)
class Job:
    """What the user asked for.

    `changes` apply to the preset, as in `Settings.changed`, but their model may be a class.
    `parent` is a run to fine-tune. `step` is for a script that trains with a loss of its own.
    """

    out: Path | None
    sources: Sources = field(default_factory=Sources)
    changes: Mapping[str, Any] = field(default_factory=dict)
    controls: Controls = field(default_factory=Controls)
    parent: str | None = None
    resume: bool = False
    overwrite: bool = False
    command: str = ""
    step: Callable[..., PlainStep] | None = None


def run_job(job: Job) -> Reader | None:
    """Trains, and returns the run's reader on the rank that writes. A signal raises `Stopped`."""
    if job.resume and job.overwrite:
        raise InputError("--resume continues a run and --overwrite replaces it. Pass only one.")
    if job.out is None and (job.resume or not job.sources.demo):
        raise InputError("Name the run's folder with --out, or try `iterqa train --demo`.")
    with ExitStack() as stack:
        ranks = stack.enter_context(join_ranks(job.controls.device))
        folder = RunFolder(job.out or stack.enter_context(tempfile.TemporaryDirectory()))
        terminal = Terminal(quiet=not ranks.writes)
        earlier = None
        if ranks.writes:
            stack.enter_context(folder.locked())
            earlier = _earlier_config(job, folder)
        earlier = ranks.gather(earlier)[0]
        plan = _plan(job, folder, earlier, ranks, terminal)
        trainer = _prepare(job, plan, folder, earlier, ranks, terminal)
        process = describe_process(job.command, ranks)
        _announce(trainer, process, terminal)
        signal = trainer.run(process)
        reader = None
        if ranks.writes:
            blueprints = {plan.blueprint.name: plan.blueprint}
            reader = None if signal else open_reader(folder, blueprints, ranks.device)
            _conclude(job, trainer, reader, terminal)
        if signal:
            raise Stopped(signal)
        return reader


def _earlier_config(job: Job, folder: RunFolder) -> Config | None:
    """The config of the run to resume, or None if a new run may start in `folder`."""
    if not job.resume:
        inputs = [*job.sources.files, *filter(None, [job.parent])]
        outputs.check_new_run(folder.path, inputs, overwrite=job.overwrite)
        return None
    if not folder.has(CONFIG):
        raise InputError(f"{folder.path} holds no run to resume. Leave out --resume to start one.")
    config = folder.read_config()
    if config["model"] == ENSEMBLE:
        raise InputError(f"{folder.path} is an ensemble, which has no training to resume.")
    if folder.has(BEST) and not folder.has(LATEST):
        raise InputError(
            f"{folder.path} has no {LATEST} to resume from, and starting again would replace its "
            f"{BEST}. To fine-tune those weights, pass --from {shlex.quote(str(folder.path))} "
            "and another --out."
        )
    return config


def _plan(
    job: Job, folder: RunFolder, earlier: Config | None, ranks: Ranks, terminal: Terminal
) -> Plan:
    if earlier is None:
        return new_plan(job.sources, job.changes, job.parent)
    plan = resumed_plan(folder, earlier, job.sources, job.changes, job.parent)
    with folder.reading(CONFIG):
        _check_resumable(earlier, plan.settings, ranks, terminal)
    return plan


def _prepare(
    job: Job,
    plan: Plan,
    folder: RunFolder,
    earlier: Config | None,
    ranks: Ranks,
    terminal: Terminal,
) -> Trainer:
    """Checks everything that can be checked before it changes the folder."""
    if job.controls.tensorboard:
        board_writer()
    vectors = folder.read_vectors() if earlier and folder.has(VECTORS) else None
    if vectors is None or job.sources.vectors:
        vectors = read_plan_vectors(plan, terminal, vectors)
    settings = plan.settings
    model = _build(plan, vectors, folder if earlier else None)
    if vectors.pieces and isinstance(model, Adapter):
        _require_vector_arguments(model)
    vectors = dataclasses.replace(vectors, spelt=model.reads_spellings)
    inputs = read_inputs(plan.sources, vectors, settings, plan.format_version, terminal)
    _set_up(model, inputs.train, ranks.device)
    if plan.parent and not ranks.gather(earlier and folder.has(LATEST))[0]:
        inherit_weights(model, vectors, RunFolder(plan.parent))

    config = _config(plan, inputs, ranks)
    if earlier is not None:
        require_same_data(earlier.get("fingerprints", {}), inputs, folder, terminal)
        config |= {key: earlier[key] for key in ("options", "fingerprints", "max_answer_tokens")}
    kind = job.step or step_class(model, inputs.train, ranks.device, graphs=job.controls.graphs)
    take_step = kind(model, inputs.train, settings, ranks)
    longest = config["max_answer_tokens"]
    trainer = Trainer(model, take_step, inputs.scored, longest, folder, job.controls, terminal)
    if earlier is not None:
        trainer.restore()
    if trainer.record.epochs > settings.epochs:
        raise InputError(
            f"The run has already done {trainer.record.epochs:g} epochs, more than --epochs "
            f"{settings.epochs}."
        )
    trainer.rehearse()
    if ranks.writes:
        if job.overwrite:
            folder.overwrite()
        _write_fixed_files(folder, config, inputs, plan.sources)
    return trainer


def _check_resumable(earlier: Config, settings: Settings, ranks: Ranks, terminal: Terminal) -> None:
    if earlier["ranks"] != ranks.count:
        raise InputError(
            f"The run trained on {earlier['ranks']} rank(s) and cannot resume on {ranks.count}, "
            "which would change its batches. Start as many as before."
        )
    if settings.epochs != earlier["settings"]["epochs"] and settings.schedule == "linear":
        terminal.say(f"The learning rate now falls to zero at the end of epoch {settings.epochs}.")


def _build(plan: Plan, vectors: WordVectors, resumed: RunFolder | None) -> SpanModel | Adapter:
    """A new model. If its options are wrong, so is the config of `resumed`, or else a flag."""
    torch.manual_seed(plan.settings.seed)
    try:
        return plan.blueprint.build(vectors.matrix, plan.settings.options)
    except OptionError as error:
        if resumed:
            raise unfit_options(resumed, error) from error
        raise


def _require_vector_arguments(model: Adapter) -> None:
    """A user's table has no row for a word of several pieces, which would be unknown to it."""
    for name in ("forward", "attention_maps"):
        method = getattr(model.module, name, None)
        if method and not inspect.signature(method).parameters.keys() >= set(TOKEN_VECTORS):
            raise InputError(
                f"With --word-pieces, the {name} method of {model.name} must also take "
                f"{' and '.join(f'{argument}=None' for argument in TOKEN_VECTORS)}, and read its "
                "tokens' vectors from those. Add them, or train with --vectors."
            )


def _set_up(model: SpanModel | Adapter, train: Corpus, device: torch.device) -> None:
    """Moves a new model to its device, and shows it the data before any weights are loaded."""
    model.to(device)
    if isinstance(model, Adapter):
        batch = train.batch(range(min(len(train), _QUESTIONS_TRIED)))
        model.try_out([x.to(device) for x in batch.inputs])
    elif model.config.tuned_words:  # A parent's or a checkpoint's weights bring their own choice.
        model.choose_tuned_words(train.question_word_counts())


def _config(plan: Plan, inputs: Inputs, ranks: Ranks) -> Config:
    options = plan.blueprint.all_options(plan.settings.options)
    return {
        "format_version": plan.format_version,
        **describe_settings(dataclasses.replace(plan.settings, options=options)),
        "tokenizer": plan.tokenizer,
        "max_answer_tokens": inputs.max_answer_tokens(),
        "from": plan.parent,
        "ranks": ranks.count,
        "data": dataclasses.asdict(plan.sources.absolute()),
        "fingerprints": fingerprints(inputs),
    }


def _write_fixed_files(folder: RunFolder, config: Config, inputs: Inputs, sources: Sources) -> None:
    """The config comes first: from then on, `--resume` can write whatever is missing."""
    folder.write_config(config)
    if not folder.has(VECTORS):
        folder.write_vectors(inputs.vectors)
    if "holdout" in inputs.scored and not folder.has(LATEST):
        # These are copies of training rows, so they are no more public than the training file.
        private = sources.train is not None and is_private(locate(sources.train)[0])
        folder.write_holdout(inputs.scored["holdout"].examples, private=private)


def _announce(trainer: Trainer, process: Mapping[str, Any], terminal: Terminal) -> None:
    step = trainer.take_step
    parameters = sum(parameter.numel() for parameter in trainer.optimizer.parameters)
    if step.ranks.device.type == "cuda":
        manner = "CUDA graphs" if isinstance(step, GraphedStep) else "no CUDA graphs"
    else:
        manner = f"threads: {process['threads']}"
    if step.ranks.count > 1:
        manner += f", ranks: {step.ranks.count}"
    terminal.say(
        f"Training {step.settings.model} ({parameters:,} trainable parameters) in "
        f"{step.settings.precision} on {process['hardware']} ({manner})."
    )
    listed = [f"{op} on {' and '.join(sorted(names))}" for op, names in trainer.backends.items()]
    if listed:
        terminal.say(f"Back ends: {', '.join(listed)}.")


def _conclude(job: Job, trainer: Trainer, reader: Reader | None, terminal: Terminal) -> None:
    summary = write_summary(trainer.folder)
    if job.sources.demo and reader:
        _show_answers(reader, trainer.scored["dev"], terminal)
    if job.out is None:
        terminal.say("The run was not kept. Pass --out to keep one.")
    elif trainer.record.scored_epochs < trainer.epochs:
        terminal.say(
            f"Stopped after step {trainer.record.step:,} and saved. "
            f"Continue with: {_resume_command(job.out, trainer)}"
        )
    else:
        terminal.say(
            f"Saved to {job.out}; it answers with the weights of epoch {summary['epochs']:g}."
        )


def _resume_command(out: Path, trainer: Trainer) -> str:
    program, flags = "iterqa", ["--resume"]
    if trainer.ranks.count > 1:
        program = f"torchrun --nproc-per-node {trainer.ranks.count} -m iterqa_fast"
    if is_class_name(model := trainer.take_step.settings.model):
        flags += ["--model", model]
    if trainer.controls.device:
        flags += ["--device", str(trainer.controls.device)]
    return f"{program} {shlex.join(['train', *flags, '--out', str(out)])}"


def _show_answers(reader: Reader, dev: Corpus, terminal: Terminal) -> None:
    context = dev.examples[0].context
    terminal.say(f"\n{context}")
    for example in [e for e in dev.examples if e.context == context][:_DEMO_ANSWERS]:
        answer = reader.answer(example.question, context)
        terminal.say(f"  {example.question} {answer.text} ({answer.score:.0%})")
    terminal.say("")

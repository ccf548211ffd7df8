from unittest import mock

import torch

from iterqa_fast.data import spell

WORDS = [
    "Ada",
    "ada",
    "ADA",
    "lives",
    "lived",
    "living",
    "livid",
    "in",
    "is",
    "Oslo",
    "oslo",
    "Zoë",
    "a",
    "1,000",
    "extraordinarily-long",
]


def spellings_of(ids):
    """As if `WORDS` were the vocabulary, again and again."""
    words = [WORDS[word % len(WORDS)] for word in ids.flatten().tolist()]
    return spelt(words).view(*ids.shape, -1).to(ids.device)


def spelt(words):
    ends = torch.tensor([len(word) for word in words]).cumsum(0).tolist()
    return torch.from_numpy(spell("".join(words), [0, *ends[:-1]], ends))


def with_spellings(p, p_lengths, q, q_lengths):
    return p, p_lengths, q, q_lengths, spellings_of(p), spellings_of(q)


def inputs_of(model, *batch):
    """The passages' and the questions' rows, as they reach the model's first layer."""
    with mock.patch.object(model, "read", wraps=model.read) as read:
        model(*batch)
    return read.call_args.args[:2]

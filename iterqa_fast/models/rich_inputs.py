"""What a model can know of a token besides its frozen vector, before any recurrent layer."""

import numpy as np
import torch
from torch import Tensor, nn

from ..ops import matches
from ..ops._dispatch.checks import as_array, readable
from ..ops.pair import Tokens
from .config import Config
from .pair import Pair
from .tables import look_up

LETTERS = 16
"""The bytes of a token's spelling, as `iterqa_fast.data.spell` gives it."""

_LETTER_WIDTH = 16
_WINDOW = 5


class CharacterEncoder(nn.Module):
    """A convolution over a token's letters, and each filter's largest response."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.letters = nn.Embedding(256, _LETTER_WIDTH)
        self.filters = nn.Linear(_WINDOW * _LETTER_WIDTH, width)

    def forward(self, spellings: Tensor, *, fixed_shapes: bool) -> Tensor:
        """uint8 [R, L] -> [R, width].

        Most of a batch's tokens repeat another, so each spelling is encoded once. A GPU encodes
        them all, because the host would have to wait for their count.
        """
        if fixed_shapes or not readable(spellings):
            return self._encode(spellings)
        as_bytes = as_array(spellings).view(f"S{spellings.shape[1]}")[:, 0]
        _, firsts, copies = np.unique(as_bytes, return_index=True, return_inverse=True)
        return self._encode(spellings[firsts]).index_select(0, torch.from_numpy(copies))

    def _encode(self, spellings: Tensor) -> Tensor:
        """As a product of windows: cuDNN's convolution may give other bits on every call."""
        padded = spellings.new_zeros(spellings.shape[0], LETTERS + _WINDOW - 1, dtype=torch.int64)
        padded[:, 1 : LETTERS + 1] = spellings
        letters = look_up(self.letters, padded)
        in_a_row = letters.view(letters.shape[0], (LETTERS + _WINDOW - 1) * _LETTER_WIDTH)
        windows = in_a_row.unfold(1, _WINDOW * _LETTER_WIDTH, _LETTER_WIDTH).contiguous()
        return self.filters(windows).max(1).values.tanh()


class TunedWords(nn.Module):
    """Trained offsets to the vectors of a few words, whose ids are part of the state dict."""

    ids: Tensor

    def __init__(self, count: int, words: int, width: int) -> None:
        super().__init__()
        self.words = words
        self.offsets = nn.Embedding.from_pretrained(
            torch.zeros(count + 1, width), freeze=False, padding_idx=0
        )
        self.register_buffer("ids", torch.empty(count, dtype=torch.int64))
        self.choose(torch.ones(words))

    def choose(self, frequencies: Tensor) -> None:
        """Takes the most frequent words, and of equals the first. A place left over holds -1."""
        counts, ids = frequencies.sort(descending=True, stable=True)
        chosen = ids[counts > 0][: len(self.ids)]
        self.ids.fill_(-1)[: len(chosen)] = chosen

    def forward(self, ids: Tensor) -> Tensor:
        """Word ids [R] -> offsets [R, E], which are zero for all other words."""
        places = torch.arange(1, self.ids.shape[0] + 1, device=ids.device)
        # The last two entries are for unknown words, and for the places left over.
        table = self.ids.new_zeros(self.words + 2)
        table[self.ids] = places
        return look_up(self.offsets, table[ids.clamp(max=self.words)])


class RichInputs(nn.Module):
    """Joins those parts of a token's input that `config` asks for, `width` in all."""

    def __init__(self, config: Config, words: int, word_width: int) -> None:
        super().__init__()
        self.config = config
        if config.word_width:
            self.narrow = nn.Linear(word_width, config.word_width, bias=False)
            nn.init.eye_(self.narrow.weight)  # Word pieces have their principal components first.
            word_width = config.word_width
        tuned, characters = config.tuned_words, config.characters
        self.tuned = TunedWords(tuned, words, word_width) if tuned else None
        self.characters = CharacterEncoder(characters) if characters else None
        self.align = nn.Linear(word_width, word_width) if config.aligned_words else None
        self.width = (
            word_width * (1 + config.aligned_words)
            + characters
            + matches.width(config.match_features, config.spelling_matches)
        )

    def forward(self, tokens: Tokens, pair: Pair, *, fixed_shapes: bool) -> Tensor:
        """Tokens with their frozen vectors [R, E] -> [R, width]."""
        config, words = self.config, tokens.words
        rate = config.dropout if self.training else 0.0
        if config.word_width:
            words = self.narrow(words)
        if self.tuned is not None:
            words = words + self.tuned(tokens.ids)
        words = pair.drop(words, rate, config.dropout_per_text)
        parts = [words]
        if self.align is not None:
            parts.append(torch.cat(pair.attend(self.align(words).relu(), words)))
        if self.characters is not None:
            spelt = self.characters(tokens.spellings, fixed_shapes=fixed_shapes)
            parts.append(pair.drop(spelt, rate, config.dropout_per_text))
        if tokens.matches is not None:
            parts.append(tokens.matches)
        return torch.cat([part.to(words.dtype) for part in parts], 1)

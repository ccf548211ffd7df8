"""The options that every model takes. docs/models.md explains them."""

from dataclasses import dataclass, fields

from ..ops._dispatch.checks import check_positive, check_probability

_OFF_AT_ZERO = ("characters", "tuned_words", "word_width")


@dataclass(frozen=True)
class Config:
    hidden_size: int
    dropout: float = 0.0  # on the input of every LSTM and output layer
    dropout_per_text: bool = False  # one mask for all the tokens of a text
    match_features: bool = False  # tell each token whether its word occurs in the other text
    spelling_matches: bool = False  # and whether it does so as written, or by its first letters
    characters: int = 0  # the width of a vector made from each token's letters
    aligned_words: bool = False  # give each token the other text's most similar word vectors
    tuned_words: int = 0  # train the vectors of this many of the commonest question words
    word_width: int = 0  # narrow the word vectors to this width, by a trained matrix

    def __post_init__(self) -> None:
        check_probability(dropout=self.dropout)
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in _OFF_AT_ZERO:
                if type(value) is not int or value < 0:
                    raise ValueError(f"{field.name} must be a whole number from 0; got {value!r}")
            elif field.type is int:
                check_positive(**{field.name: value})
            elif field.type is bool and not isinstance(value, bool):
                raise ValueError(f"{field.name} must be true or false; got {value!r}")

    @property
    def reads_spellings(self) -> bool:
        return bool(self.characters or self.spelling_matches)

    @property
    def rich_inputs(self) -> bool:
        """Whether a token's input has more than its frozen vector and `match_features`."""
        return any([self.reads_spellings, self.aligned_words, self.tuned_words, self.word_width])

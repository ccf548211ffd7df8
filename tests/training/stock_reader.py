"""A user's file: readers in stock PyTorch. The tests copy it out of the checkout."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Mine(nn.Module):
    """It packs, trains its word vectors, keeps statistics, and would rather answer in padding."""

    def __init__(self, word_vectors, width=8, dropout=0.1):
        super().__init__()
        table = torch.cat([word_vectors, torch.zeros_like(word_vectors[:1])])
        self.words = nn.Embedding.from_pretrained(table, freeze=False)
        self.dropout = nn.Dropout(dropout)
        self.lstm = nn.LSTM(table.shape[1], width, batch_first=True, bidirectional=True)
        self.norm = nn.BatchNorm1d(2 * width)
        self.query = nn.LazyLinear(4 * width)

    def encode(self, ids, lengths):
        x = self.dropout(self.words(ids))
        pack = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.lstm(pack)[0], batch_first=True)[0]

    def forward(self, passage_ids, passage_lengths, question_ids, question_lengths):
        p = self.encode(passage_ids, passage_lengths)
        q = self.encode(question_ids, question_lengths).sum(1)
        logits = p @ self.query(self.norm(q)).unflatten(1, (-1, 2))
        positions = torch.arange(p.shape[1], device=p.device)
        return (logits + 1e4 * (positions >= passage_lengths[:, None])[:, :, None]).unbind(2)


class Dense(nn.Module):
    """It has neither packing nor a loop, reads letters, and shows its attention."""

    def __init__(self, word_vectors, width=4):
        super().__init__()
        self.words = nn.Embedding.from_pretrained(nn.functional.pad(word_vectors, (0, 0, 0, 1)))
        self.letters = nn.Embedding(256, word_vectors.shape[1])
        self.gru = nn.GRU(word_vectors.shape[1], width, batch_first=True)
        self.output = nn.Linear(width, 2)

    def forward(
        self, p_ids, p_lengths, q_ids, q_lengths, passage_spellings, question_spellings=None
    ):
        weights = self.attention_maps(p_ids, p_lengths, q_ids, q_lengths)["round 1"]
        x = self.words(p_ids) + self.letters(passage_spellings[:, :, 0].long())
        return self.output(self.gru(x + weights @ self.words(q_ids))[0]).unbind(2)

    def attention_maps(self, p_ids, p_lengths, q_ids, q_lengths):
        padding = torch.arange(q_ids.shape[1], device=q_ids.device) >= q_lengths[:, None]
        scores = self.words(p_ids) @ self.words(q_ids).transpose(1, 2) - 1e9 * padding[:, None]
        return {"round 1": scores.softmax(2), "round 2": (2 * scores).softmax(2)}

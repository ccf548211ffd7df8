"""A user's own class, which the pickles name."""

from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.drop = nn.GRU(4, 2, num_layers=2, dropout=0.3), nn.Dropout(0.3)

    def forward(self, x):
        return self.drop(self.rnn(nn.functional.dropout(x, 0.3, self.training))[0])

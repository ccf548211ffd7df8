import torch

from iterqa_fast.ops.layout import ragged
from iterqa_fast.ops.pooling import pool_rows, score_rows
from tests.targets import check


def test_scores_and_pooled_rows(target):
    def pooled(x, query, lengths):
        layout = ragged(lengths, 18, len(x)).layout
        return *pool_rows(x, layout, query), score_rows(x, layout, -query)

    lengths = torch.tensor([18, 0, 3])
    tensors = {"x": torch.randn(24, 6), "query": torch.randn(3, 6), "lengths": lengths}
    check(target, "attention", pooled, tensors)

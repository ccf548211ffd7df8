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
    got = check(target, "attention", pooled, tensors)
    x, query = tensors["x"][:18], tensors["query"][0]
    torch.testing.assert_close(got["output 0"][:18].cpu(), x @ query)
    torch.testing.assert_close(got["output 1"][0].cpu(), (x @ query).softmax(0) @ x)

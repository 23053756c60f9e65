import torch
from torch.nn.functional import cross_entropy

from nemo_rl.batch import Batch
from nemo_rl.objectives.interface import denominators
from nemo_rl.objectives.supervised import NLLLoss


def test_the_loss_is_the_cross_entropy_of_the_trained_tokens():
    batch = Batch.from_lists([[1, 2, 3], [4, 0, 1, 2]], [[0, 0, 1], [0, 1, 1, 1]])
    ids = batch.tokens["token_ids"]
    logits = torch.randn(7, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    logprobs = logits.log_softmax(1)[torch.arange(7), ids] + torch.where(batch.mask, 0, torch.nan)
    (term,) = NLLLoss()({"logprobs": logprobs}, batch).terms
    loss, expected = term.total / denominators(batch)[term.per], cross_entropy(logits, ids.where(batch.mask, -100))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, logits), torch.autograd.grad(expected, logits))

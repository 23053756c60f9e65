import torch

from nemo_rl.kernels import filtering


def test_top_p_gives_each_row_its_own_cutoff_when_rows_are_sorted_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(filtering, "_MOST_SORTED", 8)
    probs = torch.tensor([[0.5, 0.3, 0.15, 0.05], [0.02, 0.01, 0.07, 0.9], [0.1, 0.2, 0.3, 0.4]])
    torch.testing.assert_close(filtering.cutoff(probs.log(), None, 0.75).exp(), torch.tensor([[0.3], [0.9], [0.2]]))

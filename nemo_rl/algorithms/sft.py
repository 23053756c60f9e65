"""Supervised fine-tuning: maximise the likelihood of the assistant's turns."""

from nemo_rl.algorithms.supervised import batch_of, fit
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer


def train(steps: Steps, policy: Trainer) -> None:
    fit(steps, policy, NLLLoss(), batch_of, val_name="validation/val_loss")

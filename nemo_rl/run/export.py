"""Saves a trained model as a folder that transformers loads."""

import shutil
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from nemo_rl.models.loading import model_folder
from nemo_rl.training.interface import Trainer


def save_model(trainer: Trainer, tokenizer: PreTrainedTokenizerBase, model_name: str, folder: Path) -> None:
    """The folder appears only when it is whole."""
    partial = folder.with_name(f"tmp_{folder.name}")
    trainer.export(partial)
    tokenizer.save_pretrained(partial)
    if (generation := model_folder(model_name) / "generation_config.json").exists():
        shutil.copyfile(generation, partial / generation.name)
    partial.rename(folder)

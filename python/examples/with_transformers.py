"""Trains a tiny BERT with the Hugging Face Trainer, on torch's loader and then on pinlane.

It learns which of scikit-learn's dataset descriptions a line comes from. Nothing is downloaded.
"""

import tempfile

import tokenizers
import transformers
from common import report
from sklearn import datasets

from pinlane.transformers import TrainerMixin

TOPICS = (datasets.load_digits, datasets.load_iris, datasets.load_wine, datasets.load_breast_cancer)


class PinlaneTrainer(TrainerMixin, transformers.Trainer):
    pass


def lines_and_tokenizer():
    lines = [
        (line, label)
        for label, load in enumerate(TOPICS)
        for line in load().DESCR.splitlines()
        if line.strip()
    ]
    words = ["[PAD]", "[UNK]", *sorted({word for line, _ in lines for word in line.split()})]
    vocabulary = {word: number for number, word in enumerate(words)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="[PAD]")
    return [{**tokenizer(line), "label": label} for line, label in lines], tokenizer


def make_trainer(trainer_class, directory, **arguments):
    transformers.set_seed(0)
    lines, tokenizer = lines_and_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, num_labels=len(TOPICS), **sizes
    )
    arguments = {
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "per_device_train_batch_size": 16,
        "dataloader_num_workers": 2,
        "logging_steps": 1,
        "disable_tqdm": True,
        "use_cpu": True,
    } | arguments
    trainer = trainer_class(
        transformers.BertForSequenceClassification(config),
        transformers.TrainingArguments(directory, **arguments),
        data_collator=transformers.DataCollatorWithPadding(tokenizer),
        train_dataset=lines,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def losses_of(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        stock_losses = losses_of(make_trainer(transformers.Trainer, directory))
        trainer = make_trainer(PinlaneTrainer, directory)
        report(stock_losses, losses_of(trainer), trainer.stats())

import numpy as np
import pytest
import torch
import transformers
from comparing import OPTIONS, carried, options_of, run_example
from support import assert_same, in_arena
from with_transformers import PinlaneTrainer, lines_and_tokenizer, losses_of, make_trainer

from pinlane.torch import DataLoader
from pinlane.transformers import TrainerMixin


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, lines):
        self.lines = lines

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.lines[worker.id :: worker.num_workers])


def test_the_example_has_the_stock_losses():
    assert run_example("with_transformers") == 1


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_run_resumed_mid_epoch_has_the_stock_losses(tmp_path, is_stream):
    # Transformers loads an optimizer's state only on torch 2.6 and later.
    loads_everything = torch.__version__ >= "2.6"

    def run(trainer_class, checkpoint=None):
        arguments = {"per_device_train_batch_size": 64, "max_steps": 8, "save_steps": 2}
        arguments["save_only_model"] = not loads_everything
        trainer = make_trainer(trainer_class, tmp_path / str(bool(checkpoint)), **arguments)
        if is_stream:
            trainer.train_dataset = Stream(trainer.train_dataset)
        return losses_of(trainer, checkpoint), trainer

    whole, _ = run(transformers.Trainer)
    checkpoint = str(tmp_path / "False" / "checkpoint-2")
    losses, trainer = run(PinlaneTrainer, checkpoint)
    assert losses == run(transformers.Trainer, checkpoint)[0]
    assert losses == whole or not loads_everything
    # Accelerate reads one batch ahead, and reads the batches of a stream that it skips.
    assert carried(trainer.stats()) == 8 - 2 + 1 + 2 * is_stream


@pytest.mark.parametrize("persistent", [False, True])
def test_evaluation_and_prediction_come_through_pinlane(tmp_path, persistent):
    def run(trainer_class):
        trainer = make_trainer(
            trainer_class,
            tmp_path,
            per_device_eval_batch_size=16,
            dataloader_persistent_workers=persistent,
        )
        trainer.eval_dataset = lines = trainer.train_dataset[:48]
        losses = [trainer.evaluate()["eval_loss"] for _ in range(2)]
        return losses, trainer.predict(lines).predictions, trainer

    stock_losses, stock_predictions, _ = run(transformers.Trainer)
    losses, predictions, trainer = run(PinlaneTrainer)
    assert losses == stock_losses and np.array_equal(predictions, stock_predictions)
    assert [carried(trainer.stats(it)) for it in ("train", "eval", "test")] == [0, 6, 3]


@pytest.mark.parametrize(
    ("collator", "arguments"),
    [
        (transformers.DataCollatorWithPadding, {"pad_to_multiple_of": 8}),
        (transformers.DataCollatorWithPadding, {"return_tensors": "np"}),
        (transformers.DataCollatorForLanguageModeling, {"mlm": False}),
        (transformers.DataCollatorForSeq2Seq, {}),
        (transformers.DataCollatorForTokenClassification, {}),
    ],
)
def test_a_padded_batch_encoding_arrives_equal_and_in_the_arena(collator, arguments):
    lines, tokenizer = lines_and_tokenizer()
    samples = [{"input_ids": line["input_ids"]} for line in lines[:32]]
    if "mlm" not in arguments and collator is not transformers.DataCollatorWithPadding:
        samples = [sample | {"labels": sample["input_ids"]} for sample in samples]
    settings = {"batch_size": 8, "num_workers": 2, "collate_fn": collator(tokenizer, **arguments)}
    batches = list(DataLoader(samples, **settings))
    assert_same(batches, list(torch.utils.data.DataLoader(samples, **settings)))
    assert isinstance(batches[0], transformers.BatchEncoding)
    assert all(in_arena(array) for batch in batches for array in batch.values())


def test_a_batch_encoding_keeps_its_word_ids():
    _, tokenizer = lines_and_tokenizer()

    def encode(texts):
        return tokenizer(texts, padding=True, return_tensors="pt")

    (batch,) = DataLoader(["Number of", "of"], batch_size=2, num_workers=1, collate_fn=encode)
    assert [batch.word_ids(0), batch.word_ids(1)] == [[0, 1], [0, None]]


def test_options_reach_every_loader(tmp_path):
    trainer = make_trainer(PinlaneTrainer, tmp_path)
    trainer.pinlane_options, lines = OPTIONS, trainer.train_dataset
    loader = trainer.get_train_dataloader()
    loaders = [loader, transformers.trainer.skip_first_batches(loader, 1)]
    loaders += [trainer.get_eval_dataloader(lines), trainer.get_test_dataloader(lines)]
    assert list(map(options_of, loaders)) == [OPTIONS] * 4


def test_misuse_is_refused(tmp_path):
    with pytest.raises(TypeError, match="list TrainerMixin before the Trainer"):
        type("Backwards", (transformers.Trainer, TrainerMixin), {})
    trainer = make_trainer(PinlaneTrainer, tmp_path)
    with pytest.raises(ValueError, match="purpose must be one of"):
        trainer.stats("valid")
    trainer.pinlane_options = {"stateful": True}
    with pytest.raises(ValueError, match="resumes by skipping"):
        trainer.get_train_dataloader()


def test_a_loader_class_of_another_trainer_is_not_swapped_silently(tmp_path):
    class OwnLoader(torch.utils.data.DataLoader):
        pass

    class OwnTrainer(transformers.Trainer):
        def get_train_dataloader(self):
            return OwnLoader(self.train_dataset)

    trainer = make_trainer(type("Mixed", (TrainerMixin, OwnTrainer), {}), tmp_path)
    with pytest.raises(TypeError, match=r"cannot take the place of a .*OwnLoader"):
        trainer.get_train_dataloader()

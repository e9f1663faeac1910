"""The Hugging Face `Trainer`."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, get_args

from ._frameworks.versions import require

require("accelerate")
require("transformers")

from transformers import Trainer, trainer

from ._frameworks.prepared import serve
from .accelerate import skip_first_batches
from .torch._session import Options, Session

__all__ = ["TrainerMixin"]

_Purpose = Literal["train", "eval", "test"]

# The Trainer resumes through this. Ours differs from Accelerate's only for pinlane's loaders.
trainer.skip_first_batches = skip_first_batches


class TrainerMixin:
    """Puts a Trainer's loaders on pinlane: `class MyTrainer(TrainerMixin, Trainer)`."""

    pinlane_options: Mapping[str, Any] = MappingProxyType({})
    """The options of `pinlane.torch.DataLoader`, for all of this trainer's loaders."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if Trainer in order[: order.index(TrainerMixin)]:
            raise TypeError(
                f"{cls.__name__} would never use pinlane: list TrainerMixin before the Trainer "
                "among its bases"
            )

    def stats(self, purpose: _Purpose = "train") -> dict[str, Any]:
        """The counters of all the loaders made for training, for `evaluate` or for `predict`."""
        if purpose not in get_args(_Purpose):
            raise ValueError(f"purpose must be one of {get_args(_Purpose)}, not {purpose!r}")
        return self.__session(purpose).stats()

    def get_train_dataloader(self) -> Any:
        return self.__served("train", self.__trainer.get_train_dataloader())

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return self.__served("eval", self.__trainer.get_eval_dataloader(eval_dataset))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self.__served("test", self.__trainer.get_test_dataloader(test_dataset))

    @property
    def __trainer(self) -> Any:
        return super()

    def __served(self, purpose: _Purpose, loader: Any) -> Any:
        return serve(loader, self.__session(purpose).sibling())

    def __session(self, purpose: _Purpose) -> Session:
        """The Trainer makes a loader for each evaluation; this keeps their arenas warm."""
        options = Options(**self.pinlane_options)
        if options.stateful:
            raise ValueError(
                "pinlane_options cannot have stateful=True: the Trainer resumes by skipping "
                "batches, and saves no loader's state"
            )
        sessions: dict[str, Session] = vars(self).setdefault("_pinlane_sessions", {})
        if purpose not in sessions or sessions[purpose].options != options:
            sessions[purpose] = Session(options)
        return sessions[purpose]

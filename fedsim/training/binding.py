"""Giving a client its model, its settings and its trainer."""

from fedsim.common.errors import SettingError, blaming
from fedsim.core.client import Client
from fedsim.core.spec import MethodSpec
from fedsim.models.model import Model
from fedsim.scenario.train import TrainSettings
from fedsim.training.dp_sgd import DpSgdTrainer
from fedsim.training.sequential import PartialFitTrainer, SequentialTrainer


def bind_client(client: Client, model: Model, settings: TrainSettings, is_private: bool = False) -> None:
    """Give a client its model, its training settings and a trainer, and then call its `setup`.

    Use it to run a helper client inside a method. fedsim binds the scenario's own client for you.

    Args:
        client: The client, which is changed in place.
        model: It becomes `client.model`.
        settings: They become `client.train`.
        is_private: Whether the client must train with DP-SGD.

    Raises:
        SettingError: If the model or the settings do not suit the client.
    """
    vars(client).update(model=model, train=settings)  # not setattr: a client may be a frozen dataclass
    if settings.label_smoothing and not client.has_opaque_loop:  # which says itself what its loop reads
        if model.task.label_smoothing is None or (client.as_written and not client.as_written.prepared):
            raise SettingError("train.label_smoothing", "the loss has no class labels to smooth. Remove it.")
        model.task.label_smoothing = settings.label_smoothing
    spec = MethodSpec.read(None, client)
    trainer = spec.local_trainer or (DpSgdTrainer if is_private else SequentialTrainer)(spec)
    if not (is_private or spec.local_trainer or PartialFitTrainer().unsupported(client)):
        trainer = PartialFitTrainer()
    if reason := trainer.unsupported(client):
        raise SettingError("model", f"{reason}.")
    vars(client)["_trainer"] = trainer
    with blaming("client", f"setting up {spec.client_class}"):
        client.setup()

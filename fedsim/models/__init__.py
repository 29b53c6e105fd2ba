"""The built-in networks, and any network as a function of its weights."""

from fedsim.registry import Entry

REGISTRY = {
    "linear": Entry("fedsim.models.networks:linear", "Logistic regression"),
    "mlp": Entry("fedsim.models.networks:mlp", "Fully connected layers with ReLU"),
    "cnn": Entry("fedsim.models.networks:cnn", "Convolutions with max pooling, then fully connected layers"),
    "resnet18": Entry("fedsim.models.resnet:resnet18", "ResNet-18, with BatchNorm or GroupNorm"),
    "lstm": Entry("fedsim.models.lstm:CharacterLstm", "A character LSTM, for the task next-character"),
    "pretrained": Entry("fedsim.models.pretrained.network:Pretrained", "A transformers model with LoRA adapters"),
    "none": Entry("fedsim.models.networks:none", "No model, for a method that trains none"),
}

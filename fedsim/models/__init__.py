"""The built-in networks, and any network as a function of its weights."""

from fedsim.common.registry import Entry

REGISTRY = {
    "linear": Entry("fedsim.models.networks:linear", "Logistic regression"),
    "mlp": Entry("fedsim.models.networks:mlp", "Fully connected layers with ReLU"),
    "cnn": Entry("fedsim.models.networks:cnn", "Convolutions with max pooling, then fully connected layers"),
    "resnet18": Entry("fedsim.models.networks:resnet18", "ResNet-18, with BatchNorm or GroupNorm"),
    "lstm": Entry("fedsim.models.networks:CharacterLstm", "A character LSTM, for the task next-character"),
    "pretrained": Entry(
        "fedsim.models.pretrained.network:Pretrained", "A transformers model, with LoRA, a new head, or tuned in full"
    ),
    "vq-autoencoder": Entry(
        "fedsim.clients.multimodal.vq_spectrum.network:Autoencoder", "Convolutions around a vector quantizer"
    ),
    "vq-prior": Entry("fedsim.clients.multimodal.vq_spectrum.prior:Prior", "A GRU over a trained autoencoder's codes"),
    "reft": Entry("fedsim.clients.language.coca.network:Reft", "A causal model with LoReFT edits of its hidden states"),
    "lofit": Entry("fedsim.clients.language.coca.lofit:Lofit", "A causal model with offsets on a few attention heads"),
    "moe": Entry("fedsim.clients.language.moe.network:Moe", "A mixture of experts whose MoE blocks train"),
    "planted-moe": Entry("fedsim.clients.language.moe.demo:PlantedMoe", "A tiny Mixtral with a planted weak layer"),
    "moda": Entry("fedsim.clients.multimodal.moda.network:Moda", "A vision-language model with MoDA's gate and LoRA"),
    "student": Entry("fedsim.clients.multimodal.align_ti.network:Student", "A causal model beside its frozen teacher"),
    "trees": Entry("fedsim.clients.trees.ensemble:Ensemble", "The ensemble that boosted-trees grows"),
    "none": Entry("fedsim.models.networks:none", "No model, for a method that trains none"),
}

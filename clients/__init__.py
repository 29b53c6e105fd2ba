"""The client half of each method."""

from typing import Any

from fedsim.common.registry import Entry, exported

REGISTRY = {
    "supervised": Entry("fedsim.core.client:Client", "Gradient descent on the client's rows"),
    "proximal": Entry("fedsim.clients.proximal:ProximalClient", "FedProx's client"),
    "scaffold": Entry("fedsim.clients.scaffold:ScaffoldClient", "SCAFFOLD's client, which keeps a control variate"),
    "fednova": Entry("fedsim.clients.fednova:FedNovaClient", "Divides its update by its number of steps"),
    "feddyn": Entry("fedsim.clients.feddyn:FedDynClient", "FedDyn's client, which keeps its last gradient"),
    "moon": Entry("fedsim.clients.moon:MoonClient", "Adds MOON's contrastive loss"),
    "fedsam": Entry("fedsim.clients.fedsam:FedSAMClient", "Takes sharpness-aware (SAM) steps"),
    "mime": Entry("fedsim.clients.mime:MimeClient", "Steps with the server's optimiser, whose moments stay fixed"),
    "fedproto": Entry("fedsim.clients.fedproto:FedProtoClient", "Pulls its features to the classes' prototypes"),
    "qfedavg": Entry("fedsim.clients.qfedavg:QFedAvgClient", "Also sends the global model's loss"),
    "finetune": Entry("fedsim.clients.finetune:FineTuneClient", "Keeps a fine-tuned copy of the global model"),
    "personal-layers": Entry(
        "fedsim.clients.personal_layers:PersonalLayersClient", "Keeps some layers private, and shares the rest"
    ),
    "fedrep": Entry("fedsim.clients.fedrep:FedRepClient", "Trains its own head, then the shared body"),
    "ditto": Entry("fedsim.clients.ditto:DittoClient", "Trains the global model, then a personalised one"),
    "pfedme": Entry("fedsim.clients.pfedme:PFedMeClient", "Solves a proximal problem on each batch"),
    "per-fedavg": Entry("fedsim.clients.per_fedavg:PerFedAvgClient", "Takes meta-learning (MAML) steps"),
    "apfl": Entry("fedsim.clients.apfl:ApflClient", "Trains the global model and its mix with a personal one"),
    "fedala": Entry("fedsim.clients.fedala:FedALAClient", "Mixes the global model into its own, weight by weight"),
    "fedbabu": Entry("fedsim.clients.fedbabu:FedBABUClient", "Trains the body under a fixed head"),
    "fedrod": Entry("fedsim.clients.fedrod:FedRoDClient", "Trains on a class-balanced loss, with a personal head"),
    "fedlc": Entry("fedsim.clients.fedlc:FedLCClient", "Calibrates the logits by its label counts"),
    "ifca": Entry("fedsim.clients.ifca:IfcaClient", "Trains the model that fits its rows best"),
    "narrow": Entry("fedsim.clients.narrow:NarrowClient", "Trains a narrower copy of the network"),
    "local": Entry("fedsim.clients.local:LocalClient", "Trains a model of its own, and sends nothing"),
    "trees": Entry("fedsim.clients.trees.client:TreeClient", "Sends histograms of gradients, for boosted trees"),
    "adapter": Entry(
        "fedsim.clients.adapters:AdapterClient", "Trains a LoRA adapter, optionally mixed with frozen ones"
    ),
    "frozen-a-adapter": Entry("fedsim.clients.adapters:FrozenAClient", "Trains only the B matrices of a LoRA adapter"),
    "merging-adapter": Entry("fedsim.clients.flora:MergingClient", "Merges LoRA adapters, and trains a fresh one"),
    "routed-adapter": Entry("fedsim.clients.adapters:RoutedClient", "Mixes LoRA adapters with a router"),
    "dual-adapter": Entry("fedsim.clients.adapters:DualClient", "Trains a global LoRA adapter, then a private one"),
    "independence": Entry(
        "fedsim.clients.independence.client:IndependenceClient", "Summarises its rows for a test of independence"
    ),
    "dsgd": Entry("fedsim.clients.dsgd:DsgdClient", "Keeps its own model, and mixes it with its neighbours'"),
    "gradient-tracking": Entry(
        "fedsim.clients.gradient_tracking:TrackingClient", "As dsgd, with its gradient corrected towards the mean"
    ),
    "klevel": Entry("fedsim.clients.klevel.client:KLevelClient", "One node of a K-level problem"),
    "describing": Entry("fedsim.clients.statistics.describing:DescribingClient", "Summarises its columns"),
    "regression": Entry("fedsim.clients.statistics.regression:RegressionClient", "Sums a likelihood's derivatives"),
    "event-counts": Entry("fedsim.clients.statistics.event_counts:EventCountsClient", "Counts events on a time grid"),
    "float-networks": Entry(
        "fedsim.clients.optimization.float_networks.client:CompilingClient", "Compiles its table into hidden units"
    ),
    "float-fitting": Entry(
        "fedsim.clients.optimization.float_networks.client:FittingClient", "Trains on a table's values and gradients"
    ),
    "inverse-optimization": Entry(
        "fedsim.clients.optimization.inverse.client:ChoiceClient", "Replays its log of offers and choices"
    ),
    "gcpa": Entry("fedsim.clients.multimodal.gcpa.client:EncoderClient", "Maps its encoders into a shared space"),
    "vq-spectrum": Entry(
        "fedsim.clients.multimodal.vq_spectrum.client:CodebookClient",
        "Trains a quantised autoencoder with a penalty on its codebook (Zhang et al. 2026)",
    ),
    "vq-prior": Entry(
        "fedsim.clients.multimodal.vq_spectrum.prior_client:PriorClient", "Learns to generate an autoencoder's codes"
    ),
    "codebook-report": Entry(
        "fedsim.clients.multimodal.vq_spectrum.report:CodebookReport", "Reports the spectra of existing codebooks"
    ),
    "shampoo": Entry(
        "fedsim.clients.optimization.shampoo.client:GradientWatcher",
        "Compares its gradients with Shampoo's convergence rate",
    ),
    "shampoo-rate": Entry(
        "fedsim.clients.optimization.shampoo.rate:RateClient", "Checks Shampoo's convergence rate with known constants"
    ),
    "repo": Entry("fedsim.clients.language.repo.client:RepoClient", "Learns from preferences by regret, or by DPO"),
    "ps-ppo": Entry(
        "fedsim.clients.language.ps_ppo.client:PsPpoClient", "Learns from a reward, on prefixes of its rollouts"
    ),
    "spard": Entry("fedsim.clients.language.spard.client:SpardClient", "Fine-tunes while preserving a safety policy"),
    "branch-and-cut": Entry(
        "fedsim.clients.optimization.branch_and_cut.client:BranchAndCut",
        "Measures the search trees of a branching or cut score (Cheng and Basu 2026)",
    ),
    "learned-branching": Entry(
        "fedsim.clients.optimization.branch_and_cut.imitation:LearnedBranching",
        "Fits a linear score to strong branching, and measures its search trees",
    ),
    "sarl": Entry("fedsim.clients.optimization.sarl.client:Sector", "Learns to keep aircraft apart (Gu et al. 2026)"),
    "coca": Entry("fedsim.clients.language.coca.client:CocaClient", "Names concepts, then decides (Yang et al. 2026)"),
    "moe-routes": Entry(
        "fedsim.clients.language.moe.client:MoeRoutesClient", "Audits and hardens expert routing (Jiang et al. 2026)"
    ),
    "air": Entry("fedsim.clients.language.air.client:AirClient", "Guards an agent's tools (Xiao et al. 2026)"),
    "audio-watermark": Entry(
        "fedsim.clients.multimodal.audio_watermark.client:RecordingsClient", "Counts the tokens that a codec confuses"
    ),
    "moda": Entry(
        "fedsim.clients.multimodal.moda.client:ModaClient", "Gates visual tokens by the question (Barrios et al. 2026)"
    ),
    "align-ti": Entry(
        "fedsim.clients.multimodal.align_ti.client:AlignTiClient", "Distils token interactions (Chen et al. 2026)"
    ),
    "sparse": Entry("fedsim.clients.sparse:SparseClient", "Adds an L1 penalty on the weight matrices"),
}


def __getattr__(name: str) -> Any:
    return exported(REGISTRY, __name__, name)

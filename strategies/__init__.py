"""The server half of each method. `from fedsim.strategies import FedAvg` loads only that one."""

from typing import TYPE_CHECKING, Any

from fedsim.common.registry import Entry, exported

if TYPE_CHECKING:
    from fedsim.strategies.fedavg import FedAvg as FedAvg

REGISTRY = {
    "fedavg": Entry("fedsim.strategies.fedavg:FedAvg", "The mean update, weighted by examples (McMahan et al. 2017)"),
    "fedprox": Entry(
        "fedsim.strategies.fedprox:FedProx", "FedAvg with a proximal term in the local loss (Li et al. 2020)"
    ),
    "scaffold": Entry(
        "fedsim.strategies.scaffold:Scaffold", "Control variates that correct client drift (Karimireddy et al. 2020)"
    ),
    "median": Entry(
        "fedsim.strategies.robust.strategies:Median", "Robust: the coordinate-wise median (Yin et al. 2018)"
    ),
    "trimmed-mean": Entry(
        "fedsim.strategies.robust.strategies:TrimmedMean", "Robust: the mean without the extremes (Yin et al. 2018)"
    ),
    "krum": Entry(
        "fedsim.strategies.robust.strategies:Krum", "Robust: the most central update (Blanchard et al. 2017)"
    ),
    "multi-krum": Entry(
        "fedsim.strategies.robust.strategies:MultiKrum", "Robust: the mean of the most central updates"
    ),
    "geometric-median": Entry(
        "fedsim.strategies.robust.strategies:GeometricMedian", "Robust: the geometric median (Pillutla et al. 2022)"
    ),
    "norm-clip": Entry(
        "fedsim.strategies.robust.strategies:NormClip", "Robust: the mean of clipped updates (Sun et al. 2019)"
    ),
    "bulyan": Entry(
        "fedsim.strategies.robust.strategies:Bulyan", "Robust: Krum, then a trimmed mean (El Mhamdi et al. 2018)"
    ),
    "fltrust": Entry(
        "fedsim.strategies.robust.fltrust:FLTrust", "Robust: trust scores from the server's own data (Cao et al. 2021)"
    ),
    "fedavgm": Entry("fedsim.strategies.fedopt:FedAvgM", "FedAvg with momentum at the server (Hsu et al. 2019)"),
    "fedadam": Entry("fedsim.strategies.fedopt:FedAdam", "Adam at the server (Reddi et al. 2021)"),
    "fedyogi": Entry("fedsim.strategies.fedopt:FedYogi", "Yogi at the server (Reddi et al. 2021)"),
    "fedadagrad": Entry("fedsim.strategies.fedopt:FedAdagrad", "Adagrad at the server (Reddi et al. 2021)"),
    "fednova": Entry("fedsim.strategies.fednova:FedNova", "Updates normalised by their local steps (Wang et al. 2020)"),
    "feddyn": Entry(
        "fedsim.strategies.feddyn:FedDyn", "Dynamic regularisation against client drift (Acar et al. 2021)"
    ),
    "moon": Entry("fedsim.strategies.moon:Moon", "A contrastive loss towards the global model (Li et al. 2021)"),
    "fedsam": Entry("fedsim.strategies.fedsam:FedSAM", "Sharpness-aware steps at the clients (Qu et al. 2022)"),
    "mime": Entry("fedsim.strategies.mime:Mime", "The server's momentum in every step (Karimireddy et al. 2021)"),
    "feddf": Entry("fedsim.strategies.feddf:FedDF", "The server distils the clients' models (Lin et al. 2020)"),
    "fedproto": Entry(
        "fedsim.strategies.fedproto:FedProto", "Local models that share class prototypes (Tan et al. 2022)"
    ),
    "cyclic": Entry("fedsim.strategies.cyclic:Cyclic", "One model passes from client to client (Chang et al. 2018)"),
    "hierarchical": Entry(
        "fedsim.strategies.hierarchical:Hierarchical", "Averaging at edge servers, then in the cloud (Liu et al. 2020)"
    ),
    "qfedavg": Entry(
        "fedsim.strategies.qfedavg:QFedAvg", "More weight for clients with a higher loss (Li et al. 2020)"
    ),
    "fedasync": Entry(
        "fedsim.strategies.fedasync:FedAsync", "Asynchronous: mixes in each reply at once (Xie et al. 2019)"
    ),
    "fedbuff": Entry("fedsim.strategies.fedbuff:FedBuff", "Asynchronous, with a buffer (Nguyen et al. 2022)"),
    "finetune": Entry("fedsim.strategies.finetune:FineTune", "FedAvg, then each client fine-tunes its own copy"),
    "fedper": Entry("fedsim.strategies.fedper:FedPer", "A shared body and personal heads (Arivazhagan et al. 2019)"),
    "fedrep": Entry(
        "fedsim.strategies.fedrep:FedRep", "Trains a personal head, then the shared body (Collins et al. 2021)"
    ),
    "fedbn": Entry("fedsim.strategies.fedbn:FedBN", "Normalisation layers stay local (Li et al. 2021)"),
    "ditto": Entry("fedsim.strategies.ditto:Ditto", "Personalised models kept near the global one (Li et al. 2021)"),
    "pfedme": Entry("fedsim.strategies.pfedme:PFedMe", "Personalised models by Moreau envelopes (Dinh et al. 2020)"),
    "per-fedavg": Entry(
        "fedsim.strategies.per_fedavg:PerFedAvg", "A model that adapts in one step (Fallah et al. 2020)"
    ),
    "apfl": Entry("fedsim.strategies.apfl:Apfl", "A learned mix of a local and the global model (Deng et al. 2020)"),
    "fedala": Entry(
        "fedsim.strategies.fedala:FedALA", "Mixes local and global models for each weight (Zhang et al. 2023)"
    ),
    "fedbabu": Entry("fedsim.strategies.fedbabu:FedBABU", "A fixed random head, then fine-tuning (Oh et al. 2022)"),
    "fedrod": Entry(
        "fedsim.strategies.fedrod:FedRoD", "A class-balanced loss and a personal head (Chen and Chao 2022)"
    ),
    "fedlc": Entry("fedsim.strategies.fedlc:FedLC", "Logits calibrated against label skew (Zhang et al. 2022)"),
    "lg-fedavg": Entry("fedsim.strategies.lg_fedavg:LGFedAvg", "Personal bodies and a shared head (Liang et al. 2020)"),
    "ifca": Entry("fedsim.strategies.ifca:Ifca", "A model for each cluster of clients (Ghosh et al. 2020)"),
    "heterofl": Entry("fedsim.strategies.heterofl:HeteroFL", "Narrower models for weak devices (Diao et al. 2021)"),
    "hetlora": Entry("fedsim.strategies.lora.hetlora:HetLora", "LoRA ranks that differ by client (Cho et al. 2024)"),
    "local": Entry("fedsim.strategies.local:Local", "A baseline: each client trains alone"),
    "centralized": Entry(
        "fedsim.strategies.centralized:Centralized", "A baseline: training on all the clients' rows pooled"
    ),
    "boosted-trees": Entry(
        "fedsim.strategies.trees.strategy:BoostedTrees", "Gradient-boosted trees, the same as on the pooled rows"
    ),
    "fedtreelora": Entry(
        "fedsim.strategies.lora.fedtreelora:FedTreeLoRA", "LoRA shared block by block along a tree (Bian et al. 2026)"
    ),
    "fedavg-lora": Entry("fedsim.strategies.lora.baselines:FedAvgLora", "One averaged LoRA adapter"),
    "ffa-lora": Entry("fedsim.strategies.lora.ffa_lora:FfaLora", "LoRA with A frozen and B averaged (Sun et al. 2024)"),
    "flora": Entry("fedsim.strategies.lora.flora:FLoRA", "LoRA adapters are stacked and merged (Wang et al. 2024)"),
    "fedsa": Entry("fedsim.strategies.lora.baselines:FedSA", "LoRA's A is averaged, and B is private"),
    "feddpa": Entry("fedsim.strategies.lora.baselines:FedDPA", "A global LoRA adapter and a private one"),
    "fedalt": Entry("fedsim.strategies.lora.baselines:FedALT", "A private LoRA adapter, routed with the others' mean"),
    "fedlease": Entry("fedsim.strategies.lora.fedlease:FedLEASE", "A LoRA expert for each cluster, and routers"),
    "fedit": Entry("fedsim.strategies.fedit.strategy:FedIT", "A test of independence across sites (Ren et al. 2026)"),
    "fuit": Entry("fedsim.strategies.fedit.baselines:FUIT", "A kernel test of independence (Li et al. 2024)"),
    "fisher": Entry("fedsim.strategies.fedit.baselines:Fisher", "Each site's own test of independence, combined"),
    "pooled-spearman": Entry(
        "fedsim.strategies.fedit.baselines:PooledSpearman", "A baseline: Spearman's test on all the rows pooled"
    ),
    "dsgd": Entry("fedsim.strategies.dsgd:Dsgd", "No server: train, then mix with the neighbours (Lian et al. 2017)"),
    "gradient-tracking": Entry(
        "fedsim.strategies.gradient_tracking:GradientTracking", "No server: follow the network's mean gradient"
    ),
    "klevel": Entry(
        "fedsim.strategies.klevel.strategy:KLevel", "Multi-level optimization over a graph (after Zhang et al. 2026)"
    ),
    "describe": Entry("fedsim.strategies.statistics.describe:Describe", "Table 1: the cohort by site and by outcome"),
    "glm": Entry("fedsim.strategies.statistics.glm:Glm", "Linear, logistic or Poisson regression"),
    "cox": Entry("fedsim.strategies.statistics.cox:Cox", "Proportional hazards, stratified by site"),
    "kaplan-meier": Entry(
        "fedsim.strategies.statistics.kaplan_meier:KaplanMeier", "Survival curves and the log-rank test"
    ),
    "float-networks": Entry(
        "fedsim.strategies.optimization.float_networks:FloatNetworks",
        "A network with a table's exact values and gradients (after Park et al. 2026)",
    ),
    "inverse-optimization": Entry(
        "fedsim.strategies.optimization.inverse:InverseOptimization",
        "A ranking from observed choices (Oki and Sakaue 2026)",
    ),
    "gcpa": Entry("fedsim.strategies.multimodal.gcpa:Gcpa", "One shared space for many encoders (Achara et al. 2026)"),
    "xfedalign": Entry(
        "fedsim.strategies.xfedalign:XFedAlign", "Feature importances that agree across sites (Wasif et al. 2026)"
    ),
    "local-xai": Entry("fedsim.strategies.xfedalign:LocalXai", "A baseline: each site's own integrated gradients"),
    "fedattr-agg": Entry(
        "fedsim.strategies.xfedalign:FedAttrAgg", "A baseline: the median of the sites' integrated gradients"
    ),
    "moda-personal": Entry("fedsim.strategies.multimodal.moda:PersonalGate", "Each client keeps its own MoDA gate"),
    "align-ti": Entry("fedsim.strategies.multimodal.align_ti:AlignTi", "Chooses one teacher's layer for all clients"),
    "spard": Entry(
        "fedsim.strategies.language.spard:Spard", "The server restores a safety policy (after Chen et al. 2026)"
    ),
    "air": Entry("fedsim.strategies.language.air:Air", "Shares the guardrails that agents learn from incidents"),
    "audio-watermark": Entry(
        "fedsim.strategies.multimodal.audio_watermark:AudioWatermark",
        "Clusters of audio tokens that carry a keyed mark (Milis et al. 2026)",
    ),
    "fed-xai": Entry("fedsim.strategies.xfedalign:FedXai", "A baseline: a sparse linear model that explains itself"),
}


def __getattr__(name: str) -> Any:
    return exported(REGISTRY, __name__, name)

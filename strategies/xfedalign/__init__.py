"""xFedAlign (Wasif et al., ICML 2026) and its baselines. docs/xfedalign.md describes them."""

from fedsim.strategies.xfedalign.baselines import FedAttrAgg, FedXai, LocalXai
from fedsim.strategies.xfedalign.method import XFedAlign

__all__ = ["FedAttrAgg", "FedXai", "LocalXai", "XFedAlign"]

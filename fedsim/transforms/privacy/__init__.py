"""The mathematics of privacy: accounting, clipping and the secure sum. `fedsim.addons` puts them into a run."""

"""Peak memory of FedTreeLoRA with 8 and with 80 clients: python benchmarks/lora_memory.py"""

import resource
import subprocess
import sys
import tempfile

BACKBONE_MB = 22_713_986 * 4 / 1e6


def peak_mb(clients: int) -> float:
    import fedsim

    overrides = {"partition": {"name": "iid", "clients": clients}, "rounds": 3, "evaluate.every": 0, "data.test": 0.1}
    overrides |= {"train": {"steps": 1, "batch_size": 4}, "strategy": {"warmup": 1, "fixed_c": 4}}  # every block mixes
    with tempfile.TemporaryDirectory() as folder:
        fedsim.run("papers/fedtreelora", folder, overrides=overrides, report=False)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(peak_mb(int(sys.argv[1])))
    else:
        few, many = (float(subprocess.check_output([sys.executable, __file__, str(count)])) for count in (8, 80))
        print(f"8 clients {few:.0f} MB, 80 {many:.0f} MB: {many - few:.0f} MB more. Backbone {BACKBONE_MB:.0f} MB.")

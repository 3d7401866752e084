"""A client that leases random experts of a tiny K3 and checks every byte, until it is killed.

Arguments: the checkpoint and a seed. It prints a line for each round, and dies of a wrong byte.
"""

import random
import sys
from pathlib import Path

from deltafin.client import ExpertStore
from support.tensors import as_bytes, k3_expert, raw_tensors

if __name__ == "__main__":
    folder, rng = Path(sys.argv[1]), random.Random(int(sys.argv[2]))
    tensors = raw_tensors(folder)
    with ExpertStore.connect(folder) as store:
        while True:
            layer = rng.choice(store.layers)
            for number, views in store.stream(layer, rng.sample(range(store.experts_per_layer), 5)):
                assert as_bytes(views) == k3_expert(tensors, layer, number), (layer, number)
            print(flush=True)

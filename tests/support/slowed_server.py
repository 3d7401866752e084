"""`deltafin`, whose answers only trickle for as long as the file in its first argument exists."""

import sys
import time
from pathlib import Path

from deltafin.client.mlx_lm_import import import_only_its_models

PAUSE_S = 0.5
QUICK_TOKENS = 20


def slowed(sample, brake):
    def sample_slowly(logits, temperature, top_p, seed, place):
        if place >= QUICK_TOKENS and brake.exists():
            time.sleep(PAUSE_S)
        return sample(logits, temperature, top_p, seed, place)

    return sample_slowly


if __name__ == "__main__":
    import_only_its_models()  # As the command does, before anything imports mlx-lm.
    from deltafin.cli.entry import deltafin
    from deltafin.client.decoding import token_picker

    token_picker.sample = slowed(token_picker.sample, Path(sys.argv.pop(1)))
    deltafin()

"""One small file for each model family, found by the `model_type` in config.json."""

from deltafin.client.families import granite, kimi_k3
from deltafin.client.families.family import Family

FAMILIES: dict[str, Family] = {"granitemoe": granite.FAMILY, "kimi_k3": kimi_k3.FAMILY}

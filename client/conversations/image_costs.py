"""What images would cost a model, as far as the home can tell before that is loaded."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from deltafin.client.images.files import Image
from deltafin.tiers.home import Home
from deltafin.tiers.installed.manifest import tower_id
from deltafin.tiers.installed.names import installed_models
from deltafin.tiers.installed.registry import CONFIG, parse_config
from deltafin.tiers.installed.tower import PREPROCESSOR, check_has_tower
from deltafin.tiers.names.origin import Origin


def rows_before_loading(home: Home, source: str, images: Sequence[Image]) -> list[int] | None:
    """Raises for a model without a tower. None if its configs are not on this machine yet."""
    from deltafin.client.images.patches import Processor

    if Origin(source).is_folder:
        model = tower = Path(source)  # The home's copies are of the folder as it once was.
    elif found := next((it for it in installed_models(home) if it.source == source), None):
        model, tower = found.folder, home.models / tower_id(found.id)
    else:
        return None
    with contextlib.suppress(OSError):  # The load says why, or mends it.
        check_has_tower(model, source)
        paths = model / CONFIG, tower / PREPROCESSOR
        processor = Processor(*(parse_config(path.read_bytes(), str(path)) for path in paths))
        return list(map(processor.rows, images))
    return None

"""The text of `deltafin list` and `deltafin show`."""

from deltafin.tiers.census import Holding
from deltafin.tiers.installed.architecture import Architecture
from deltafin.tiers.sizes import format_scaled, format_size


def table(holdings: list[Holding], default: str | None) -> list[str]:
    rows = [(" ", "NAME", "SIZE", "LOCAL", "FAMILY")]
    for each in holdings:
        mark = "*" if each.source == default else " "
        rows.append((mark, each.name, format_size(each.bytes_total), _local(each), each.family))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        f"{mark} {name:{widths[1]}}  {size:>{widths[2]}}  {local:{widths[3]}}  {family}"
        for mark, name, size, local, family in rows
    ]


def details(
    holding: Holding, model: Architecture, spine: str, in_place: list[str], default: str | None
) -> list[str]:
    parameters = f"{_count(model.parameters)}, of which a token uses "
    experts = f"{model.experts_per_layer:,} in each of {model.expert_layers} layers"
    local_experts = f"{holding.experts_local:,} of {holding.experts_total:,} experts"
    forms = (
        f"{form.name}{' (lossy)' * form.is_lossy} is {'used' if form.name == spine else state}"
        for form, state in holding.forms.items()
    )
    stored = holding.bytes_on_drives.items()
    places = [f"{path}, read in place" for path in in_place]
    places += [f"{drive}, {format_size(size)}" for drive, size in stored if size]
    rows = [
        ("Name", holding.name + " (the default)" * (holding.source == default)),
        ("Source", holding.source),
        ("Revision", holding.revision),
        ("Family", holding.family),
        ("Parameters", parameters + _count(model.active_parameters)),
        ("Layers", str(model.layers)),
        ("Experts", f"{experts}, {model.experts_per_token} for a token"),
        ("Context", f"{model.context:,} tokens" if model.context else "not stated"),
        ("Weights", f"experts {_all(model.expert_formats)}; spine {_all(model.spine_formats)}"),
        ("Spine", "; ".join([f"{format_size(model.spine_bytes)} as published", *forms])),
        ("Size", format_size(holding.bytes_total)),
        ("Local", f"{_local(holding)}, with {local_experts}"),
        *(("" if number else "Stored in", place) for number, place in enumerate(places)),
        ("Problem", holding.problem),
    ]
    return [f"{label:12}{text}" for label, text in rows if text]


def _local(holding: Holding) -> str:
    if not holding.bytes_total:
        return "unknown"
    # Rounded down, so that 100% means all.
    part = 100 * (holding.bytes_total - holding.bytes_missing) // holding.bytes_total
    return f"{part}% of share {holding.share}" if holding.share else f"{part}%"


def _count(number: float) -> str:
    """Such as 1.33B."""
    return format_scaled(number, "", "K", "M", "B", "T")


def _all(formats: list[str]) -> str:
    return ", ".join(formats)

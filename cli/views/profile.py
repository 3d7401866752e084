"""A reply's profile as Markdown, ready to paste into a bug report."""

from deltafin.client.decoding.reply import Reply
from deltafin.client.model import Model
from deltafin.tiers.sizes import format_size


def profile_text(model: Model, reply: Reply) -> str:
    lines = ["", *(f"- {name}: {value}" for name, value in model.description.items())]
    lines.append(f"- tokens: {len(reply.prompt_ids)} in, {len(reply.output_ids)} out")
    for stage, phases in reply.profile.items():
        total = sum(phase["seconds"] for phase in phases.values())
        lines += ["", _row(f"{stage}, per token", "seconds", "share", "bytes")]
        lines.append(_row("-" * 19, *["-" * 8 + ":"] * 3))
        for name, phase in phases.items():
            seconds, size = phase["seconds"], format_size(phase["bytes"])
            lines.append(_row(name, f"{seconds:.4f}", f"{seconds / total:.0%}", size))
        lines.append(_row("all", f"{total:.4f}", "100%", ""))
    return "\n".join(lines)


def _row(name: str, *cells: str) -> str:
    return f"| {name:<19} | {' | '.join(f'{cell:>9}' for cell in cells)} |"

"""What someone who serves a GGUF file must know: the flags that it needs, and where llama.cpp departs from it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from fastconv.formats.gguf.architecture import architecture_of
from fastconv.formats.gguf.config import CONTEXT, gguf_fields, own_entries
from fastconv.formats.gguf.parts import STEM, TOWER, files_of, metadata_in
from fastconv.formats.gguf.pooling import POOLING
from fastconv.io.gguf import SUFFIX
from fastconv.planning.model import Model
from fastconv.settings import known
from fastconv.settings.checks import Entries
from fastconv.settings.fields import written
from fastconv.settings.rope import ORIGINAL, scaling_of


def serve_command(destination: Path) -> str:
    """For a folder or a file. Only once it has been written are its flags known."""
    is_file = destination.suffix == SUFFIX and not destination.is_dir()
    whole = destination if is_file else destination / (STEM + SUFFIX)
    first, tower = next(iter(files_of(whole)), whole), whole.with_name(TOWER + whole.name)
    command = ["llama-server", "-m", str(first)]
    if not first.is_file():
        return shlex.join(command)
    stored = own_entries(metadata_in(first))
    if tower.is_file():
        command += ["--mmproj", str(tower)]
    if POOLING in stored:
        command.append("--embeddings")
    return shlex.join(command + _ramp_flags(stored))


def _ramp_flags(stored: Entries) -> list[str]:
    """llama.cpp takes YaRN's ramp from its command line, whatever a file says."""
    flags = []
    for end, usual in (("fast", 32.0), ("slow", 1.0)):
        beta = stored.get(f"rope.scaling.yarn_beta_{end}", usual)
        if isinstance(beta, float) and beta != usual:
            flags += [f"--yarn-beta-{end}", f"{beta:g}"]
    return flags


def departures(model: Model) -> list[str]:
    """Warnings of what the file states truly, and llama.cpp computes otherwise."""
    settings, architecture = model.settings, architecture_of(model)
    found = list(architecture.departures(settings))
    context, window = settings[known.CONTEXT], settings[known.WINDOW]
    if architecture.ignores_window and window and window < context:
        found.append(
            f"llama.cpp's {architecture.name} ignores sliding_window={window}, and computes another model beyond it. "
            + limiting(window)
        )
    if flags := _ramp_flags(written(gguf_fields(model), settings)):
        found.append(f"llama.cpp ignores the YaRN ramp that the file states. Serve it with {shlex.join(flags)}.")
    sections = (settings[known.ROPE_SCALING] or {}).get("mrope_section") or architecture.sections
    if "mrope_interleaved" in architecture.unstated_rope_details and _leaves_pairs_unrotated(sections):
        found.append(f"with mrope_section={list(sections)}, llama.cpp leaves the slowest rotary pairs unrotated.")
    if (scaling := scaling_of(settings, "longrope")) and context > scaling[ORIGINAL]:
        found.append(
            f"with a context of more than {scaling[ORIGINAL]} tokens, llama.cpp uses longrope's long factors "
            "even for a short text, and transformers does not."
        )
    return found


def _leaves_pairs_unrotated(sections: Sequence[int]) -> bool:
    """It deals pairs to the axes in turn. transformers gives the first axis those that another has no room for."""
    return any(pair >= 3 * sections[pair % 3] for pair in range(sum(sections))) if len(sections) == 3 else False


def limiting(window: int) -> str:
    return f"Pass --opt {CONTEXT}={window} to limit the model to its window."

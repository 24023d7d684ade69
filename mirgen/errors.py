"""The one exception that mirgen raises, and wording that its messages share."""


class MirgenError(Exception):
    """Bad input, a mistake in a spec, or a missing part of the CUDA stack."""

    __module__ = "mirgen"


# mirgen is on no package index, so its extras are installed from its folder.
CUPY_ADVICE = (
    "in mirgen's clone, run `pip install '.[cu12]'`, "
    "or `pip install '.[cu13]'` for a CUDA 13 driver"
)


def either(words: list[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"

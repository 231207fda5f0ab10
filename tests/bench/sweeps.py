"""Prints a file of cases that covers the shapes between the listed ones."""

import argparse
from collections.abc import Iterator

MEBIBYTE = 1 << 20


def widths() -> Iterator[str]:
    """256 MB of bf16, at powers of two, those ± 1, and three and five times a power of two."""
    powers = [1 << k for k in range(1, 19)]
    for op in ("layer_norm", "rms_norm", "l2_norm"):
        for width in sorted({w for p in powers for w in (p - 1, p, p + 1, 3 * p, 5 * p) if 8 <= w <= powers[-1]}):
            yield f"{op},{128 * MEBIBYTE // width}x{width},,bf16,"


def groups() -> Iterator[str]:
    """About 64 MB of bf16 or more, in both layouts."""
    for op in ("group_norm", "group_norm_silu_channels_last"):
        for height, width in ((1, 1), (2, 2), (7, 7), (16, 16), (1, 3199), (64, 64), (512, 512)):
            for batch in (1, 16, 256):
                channels = 1 << (32 * MEBIBYTE // (batch * height * width) - 1).bit_length()
                for count in (1, 32, channels) if 64 <= channels <= 1 << 17 else ():
                    yield f"{op},{batch}x{channels}x{height}x{width},{count},bf16,"
    for count in (1, 8, 32, 512):
        yield f"group_norm,65536x512,{count},bf16,"


def options() -> Iterator[str]:
    for op in ("layer_norm", "rms_norm"):
        for option in ("", "f32_parameters", "no_weight", "memory_efficient"):
            yield f"{op},32768x4096,,bf16,{option}"
        for option in ("", "bf16_output"):
            yield f"{op},16384x4096,,f32,{option}"


def main() -> None:
    sweeps = {"widths": widths, "groups": groups, "options": options}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", choices=sweeps)
    cases = sweeps[parser.parse_args().sweep]()
    print("op,shape,arg,dtype,options", *cases, sep="\n")


if __name__ == "__main__":
    main()

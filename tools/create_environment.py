"""Creates the conda environment of an environment.yml where no conda client is installed."""

import asyncio
import sys
from pathlib import Path

import rattler
import yaml


async def create(specification: Path, prefix: Path) -> None:
    environment = yaml.safe_load(specification.read_text(encoding="utf-8"))
    channels = [channel for channel in environment["channels"] if channel != "nodefaults"]
    records = await rattler.solve(
        channels, environment["dependencies"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2])))

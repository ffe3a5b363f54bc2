from pathlib import Path
from typing import Annotated

from typer import Option

from deploykit.cli import common
from deploykit.core.options import BenchOptions, Precision


def bench(
    bundle: common.Bundle,
    image: Annotated[Path | None, Option(metavar="FILE", help="A frame from your camera, if not a sample.")] = None,
    against: Annotated[Precision | None, Option(help="Also build and time the model in this precision.")] = None,
    seconds: Annotated[float, Option(help="How long to measure.")] = BenchOptions.seconds,
    engine: common.Engine = None,
    provider: common.OrtProvider = None,
    threads: common.Threads = None,
    as_json: common.Json = False,
) -> None:
    """Measure a bundle's latency and throughput, stage by stage."""
    typed = dict(locals())
    with common.running():
        options = common.options_from(BenchOptions, typed)
        from deploykit.pipeline.bench import bench
        from deploykit.report import terminal, wording

        result = bench(bundle, options, terminal.Bars())
    common.show(result, wording.bench_headline(result), wording.bench_rows(result), result.notes, as_json=as_json)
